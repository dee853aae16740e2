-- `pairs` and `next`, which go through a table in the order of keys.lua.
--
-- Lua's own `next` serves for a list, and a small table is sorted whenever it is traversed. A larger
-- one keeps its sorted keys, as an order:
--   keys, count   the keys, some of which may have been cleared since
--   positions     maps each key to its place in `keys`
--   first         the place before which every key was found cleared
--   is_new        whether `keys` was made for the traversal that is about to begin
--   may_check     whether the next traversal begins by comparing `keys` with the table
--   is_in_doubt   whether a traversal has begun without that comparison
--   is_weak       whether some keys are objects, which the order must not keep alive
--   is_appended   whether some keys are at the end, out of their sorted place
--   dropped       maps each key that the last change left out to the place of the one before it
--
-- Comparing takes as long as a traversal, so `next(t)` does it only once for each traversal that
-- reaches its end. That keeps tests for emptiness and draining loops quick. A traversal that began
-- without it looks for new keys at its end, and so has them last.
local globals, keys = ...

local is_object, precedes, sorted = keys.is_object, keys.precedes, keys.sorted
local math_type, metatable_of = math.type, debug.getmetatable
local error, next, pairs, rawget, rawlen, setmetatable, type =
  error, next, pairs, rawget, rawlen, setmetatable, type

-- Up to these sizes, a table needs no order for `next` and for `pairs`.
local TINY, SMALL = 8, 32
local CHECKED_ITEMS = 16
local WEAK_KEYS, WEAK_VALUES = { __mode = "k" }, { __mode = "v" }
local orders = setmetatable({}, WEAK_KEYS)

-- Returns whether Lua's own order for `t` is 1 to n. Lua keeps the items of a list in an array, and
-- visits that before any other key. So for a long list, it is enough to look at the two ends, and at
-- the last power of two, where the array would end if it were too short.
local function is_list(t)
  local key, length = next(t), rawlen(t)
  if key ~= 1 then return key == nil end
  if length > 2 * CHECKED_ITEMS then
    local power = CHECKED_ITEMS
    while 2 * power < length do power = 2 * power end
    key = length - CHECKED_ITEMS
    if rawget(t, power) == nil or next(t, power) ~= power + 1 or rawget(t, key) == nil then
      return false
    end
  end
  for following in next, t, key do
    key = key + 1
    if following ~= key then return false end
  end
  return key == length
end

local function set_keys(order, list, count)
  local positions = {}
  for i = 1, count do positions[list[i]] = i end
  if is_object(list[count]) or order.is_weak then
    order.is_weak = true
    setmetatable(list, WEAK_VALUES)
    setmetatable(positions, WEAK_KEYS)
  end
  order.keys, order.count, order.positions, order.first = list, count, positions, 1
end

local function new_order(t, list, count)
  local order = { may_check = true, is_in_doubt = false }
  set_keys(order, list, count)
  orders[t] = order
  return order
end

-- Adds the new keys after the others, so that the traversals under way miss none and repeat none.
local function append_keys(t, order, all, total)
  local list, count, dropped = {}, 0, setmetatable({}, WEAK_KEYS)
  local old, positions, first = order.keys, order.positions, order.first
  for i = 1, order.count do
    local key = old[i]
    if i >= first and rawget(t, key) ~= nil then
      count = count + 1
      list[count] = key
    elseif key ~= nil then dropped[key] = count end
  end
  for i = 1, total do
    if (positions[all[i]] or 0) < first then
      count = count + 1
      list[count] = all[i]
    end
  end
  order.dropped, order.is_weak = dropped, order.is_weak or is_object(all[total])
  order.is_appended = true
  set_keys(order, list, count)
end

-- Brings an order up to date, and returns whether the table had keys that it lacked.
local function check(t, order)
  local positions, first, was_in_doubt = order.positions, order.first, order.is_in_doubt
  order.may_check, order.is_in_doubt = true, false
  for key in next, t do
    if (positions[key] or 0) < first then
      if was_in_doubt then append_keys(t, order, sorted(t))
      else
        order.dropped, order.is_appended = nil, false
        set_keys(order, sorted(t))
      end
      return true
    end
  end
  return false
end

local function first_entry(t, order)
  if order.is_new then order.is_new = false
  elseif order.may_check or order.count <= SMALL then check(t, order)
  else order.is_in_doubt = true end
  order.may_check = false
  repeat
    local list = order.keys
    for i = order.first, order.count do
      local value = rawget(t, list[i])
      if value ~= nil then
        order.first = i
        return list[i], value
      end
    end
    order.first = order.count + 1
  until not (order.is_in_doubt and check(t, order))
  return nil
end

-- Returns the place after which a traversal resumes, for a key that is not among the order's own.
local function place_of(t, order, key)
  local place = order.dropped and order.dropped[key]
  if place and rawget(t, key) == nil then return place end
  if rawget(t, key) ~= nil and check(t, order) then return order.positions[key] end
  local list = order.keys
  for i = 1, order.count do
    if list[i] ~= nil and not precedes(list[i], key) then return i - 1 end
  end
  return order.count
end

-- Returns true and the key after `key`, or false if the table is too large to search each time.
local function search(t, key)
  local count, found = 0, nil
  for each in next, t do
    count = count + 1
    if count > TINY or is_object(each) then return false end
    if (key == nil or precedes(key, each)) and (found == nil or precedes(each, found)) then
      found = each
    end
  end
  return true, found
end

local function ordered_next(t, key)
  local order = orders[t]
  if not order then
    if type(t) ~= "table" then
      error("bad argument #1 to 'next' (table expected, got " .. type(t) .. ")", 2)
    end
    local index = key == nil and 0 or math_type(key) == "integer" and key > 0 and key
    if index then
      local value = rawget(t, index + 1)
      if value ~= nil then return index + 1, value end
      if index == rawlen(t) and is_list(t) then return nil end
    end
    local is_tiny, found = search(t, key)
    if is_tiny then
      if found == nil then return nil end
      return found, rawget(t, found)
    end
    order = new_order(t, sorted(t))
    order.is_new = key == nil
  end
  if key == nil then return first_entry(t, order) end
  repeat
    local place = order.positions[key] or place_of(t, order, key)
    local list = order.keys
    for i = place + 1, order.count do
      local found = list[i]
      local value = rawget(t, found)
      if value ~= nil then return found, value end
    end
    order.may_check = true
  until not (order.is_in_doubt and check(t, order))
  return nil
end

local function through(list, count)
  local place = 0
  return function(t, key)
    if key ~= list[place] then return ordered_next(t, key) end
    for i = place + 1, count do
      local value = rawget(t, list[i])
      if value ~= nil then
        place = i
        return list[i], value
      end
    end
    return nil
  end
end

globals.next = ordered_next

function globals.pairs(t)
  local metatable = metatable_of(t)
  if metatable and rawget(metatable, "__pairs") ~= nil or type(t) ~= "table" then
    local iterator, state, start = pairs(t)
    return iterator, state, start
  end
  if not orders[t] then
    if is_list(t) then return next, t, nil end
    local list, count = sorted(t)
    if count <= SMALL and not is_object(list[count]) then return through(list, count), t, nil end
    new_order(t, list, count)
  end
  return ordered_next, t, nil
end

local traversal = { orders = orders }

-- Keeps only the orders that sorting would not give again, so that a snapshot needs no others.
function traversal.end_run()
  for t, order in next, orders do
    if order.is_in_doubt then check(t, order) end
    order.may_check, order.is_new = true, false
    if not (order.is_appended or order.is_weak) then orders[t] = nil end
  end
end

-- Returns the list of the keys that a table's order has, if it has an order.
function traversal.order_of(t)
  local order = orders[t]
  if not order then return nil end
  local list = {}
  for i = order.first, order.count do
    if rawget(t, order.keys[i]) ~= nil then list[#list + 1] = order.keys[i] end
  end
  return list
end

function traversal.set_order(t, list)
  local order = { may_check = true, is_in_doubt = false, is_appended = true }
  for i = 1, #list do order.is_weak = order.is_weak or is_object(list[i]) end
  set_keys(order, list, #list)
  orders[t] = order
end

return traversal
