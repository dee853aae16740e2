-- `pairs` and `next`, which go through a table in the order of keys.lua.
--
-- Lua's own `next` serves for a list. Any other table gets an order:
--   keys, count   the sorted keys, some of which may have been cleared since
--   positions     maps each key to its place in `keys`
--   is_textual    whether it is certain that no key is a number
--
-- A small table has its order for one traversal, and shares it with the tables that have the same
-- keys. One that is larger, or has objects as keys, keeps its order, which also has:
--   first         the place before which every key was found cleared
--   may_check     whether the next traversal begins by comparing `keys` with the table
--   is_in_doubt   whether a traversal has begun without that comparison
--   is_weak       whether some keys are objects, which the order must not keep alive
--   is_appended   whether some keys are at the end, out of their sorted place
--   dropped       maps each key that the last change left out to the place of the one before it
--
-- Comparing takes as long as a traversal, so `next(t)` does it only once for each traversal that
-- reaches its end. That keeps tests for emptiness and draining loops quick. A traversal that began
-- without it looks for new keys at its end, and so has them last.
local globals, host, keys, errors, shape_finder = ...

local is_object, precedes, sorted = keys.is_object, keys.precedes, keys.sorted
local math_type, maxinteger, metatable_of = math.type, math.maxinteger, debug.getmetatable
local next, pairs, rawget, rawlen, setmetatable, type =
  next, pairs, rawget, rawlen, setmetatable, type

local SMALL, NO_KEYS = 32, {}
-- These bound the memory that the orders of small tables take.
local CACHED_KEYS, LONGEST_CACHED_KEY, MOST_UNFINISHED = 2048, 100, 1024
local CHECKED_ITEMS = 16
local WEAK_KEYS, WEAK_VALUES = { __mode = "k" }, { __mode = "v" }
local orders, small_orders = setmetatable({}, WEAK_KEYS), setmetatable({}, WEAK_KEYS)
-- How many traversals of small tables have not reached their end, and the finder of shared orders.
local unfinished, shared_order = 0, nil

-- Returns whether Lua's own order for `t` is 1 to n, for an n above 0. Lua keeps the items of a list
-- in an array, and visits that before any other key. So for a long list, it is enough to look at the
-- two ends, and at the last power of two, where the array would end if it were too short.
local function is_list(t)
  if next(t) ~= 1 then return false end
  local key, length = 1, rawlen(t)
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
  order.is_textual = not order.is_appended and type(list[1]) ~= "number"
end

local function order_with(list, count)
  local order = { keys = nil, count = nil, positions = nil, first = nil, is_textual = nil }
  set_keys(order, list, count)
  return order
end

local function sorted_order(t) return order_with(sorted(t)) end

local function can_share(key, position)
  if type(key) == "string" and #key > LONGEST_CACHED_KEY then return false end
  return position <= SMALL and not is_object(key)
end

local function forget_small_orders() small_orders, unfinished = setmetatable({}, WEAK_KEYS), 0 end

-- Many runs traverse no map, so the finder is made by the first that does.
local function first_shared_order(t)
  shared_order = shape_finder(CACHED_KEYS, can_share, sorted_order)
  return shared_order(t)
end

shared_order = first_shared_order

local function is_small(list, count)
  return count == 0 or count <= SMALL and not is_object(list[count])
end

local function keep_order(t, order)
  order.may_check, orders[t], small_orders[t] = true, order, nil
  return order
end

local function new_order(t)
  local order = shared_order(t) or sorted_order(t)
  if not is_small(order.keys, order.count) then return keep_order(t, order) end
  if unfinished == MOST_UNFINISHED then forget_small_orders() end
  if not small_orders[t] then unfinished = unfinished + 1 end
  small_orders[t] = order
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

-- Returns the first entry after a place in a small table's order, or else ends its traversal.
local function small_entry(t, order, place)
  local list = order.keys
  for i = place + 1, order.count do
    local value = rawget(t, list[i])
    if value ~= nil then return list[i], value end
  end
  small_orders[t], unfinished = nil, unfinished - 1
  return nil
end

local function first_entry(t)
  local order = orders[t]
  if not order then
    local value = rawget(t, 1)
    if value ~= nil then
      small_orders[t] = nil
      return 1, value
    end
    order = new_order(t)
    if not orders[t] then return small_entry(t, order, 0) end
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

local function later_entry(t, key)
  local order = small_orders[t] or orders[t]
  if not (orders[t] or order and order.positions[key]) then
    if math_type(key) == "integer" and key > 0 and key < maxinteger then
      local value = rawget(t, key + 1)
      if value ~= nil then return key + 1, value end
      if key == rawlen(t) and is_list(t) then return nil end
    end
    order = new_order(t)
  end
  if not orders[t] then
    return small_entry(t, order, order.positions[key] or place_of(t, order, key))
  end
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

-- Only Lua's own `next` can tell every key that was cleared from one that the table never had. Once
-- keys have been added, its verdict depends on the hash seed, so it is asked only as a last resort.
local function check_key(t, order, key)
  local is_known = order and (order.positions[key] or order.dropped and order.dropped[key])
  if not is_known or math_type(key) == "float" and key % 1 == 0 then return next(t, key) end
end

-- This and `pairs` take `...`, because Lua's errors tell a missing argument from nil.
local function ordered_next(...)
  local t, key = ...
  local order = orders[t] or small_orders[t]
  if order then
    -- Most steps end here.
    local place = order.positions[key]
    if place and (order.is_textual or math_type(key) ~= "float") then
      local found = order.keys[place + 1]
      local value = rawget(t, found)
      if value ~= nil then return found, value end
      if small_orders[t] then return small_entry(t, order, place) end
    end
  elseif type(t) ~= "table" then errors.call_as("next", next, ...) end
  if key == nil then return first_entry(t) end
  local found, value = check_key(t, order, key)
  -- The steps through a list end here.
  if not order and math_type(key) == "integer" and found == key + 1 and found > 1 then
    return found, value
  end
  return later_entry(t, key)
end

-- Returns the keys for a loop over a table that shares no order, and the place before the first.
local function keys_for_loop(t)
  if orders[t] then first_entry(t)
  else
    local list, count = sorted(t)
    if is_small(list, count) then return list, 0 end
    keep_order(t, order_with(list, count)).may_check = false
  end
  return orders[t].keys, orders[t].first - 1
end

-- The iterator of the last loop that reached its end. Making one takes longer than a short loop.
local spare

-- Returns a `next` that remembers its place in a table, and so need not look up or check a key.
local function new_iterator()
  -- While `bare_at` is the number of metatables that have been set, the table has none. It can then
  -- be read without a call to `rawget`.
  local own, list, place, last, bare_at
  local function iterator(t, key)
    if key == nil then
      if type(t) ~= "table" then return ordered_next(t) end
      local shared = not orders[t] and shared_order(t)
      if shared then list, place = shared.keys, 0 else list, place = keys_for_loop(t) end
      own, bare_at = t, not metatable_of(t) and host.metatables_set
    elseif key ~= last or t ~= own then return ordered_next(t, key) end
    local at, found, value = place, nil, nil
    repeat
      at = at + 1
      found = list[at]
      if bare_at == host.metatables_set then value = t[found] else value = rawget(t, found) end
      if value ~= nil then
        place, last = at, found
        return found, value
      end
    until found == nil
    -- The order may have gained keys, or have a gap where an object was collected.
    if orders[t] then found, value = (key == nil and first_entry or later_entry)(t, key) end
    list, last = NO_KEYS, found
    if found ~= nil then return found, value end
    own, spare = nil, iterator
    return nil
  end
  return iterator
end

globals.next = ordered_next

function globals.pairs(...)
  local t = ...
  if t == nil then errors.call_as("pairs", pairs, ...) end
  local metatable = metatable_of(t)
  if metatable and rawget(metatable, "__pairs") ~= nil then return pairs(t) end
  if type(t) ~= "table" then return ordered_next, t, nil end
  if not orders[t] then
    -- An order from an earlier `next(t)` may lack keys, and the loop may call `next` too.
    if small_orders[t] then small_orders[t] = nil end
    local first = next(t)
    if first == nil then return ordered_next, t, nil end
    if first == 1 and is_list(t) then return next, t, nil end
  end
  local iterator = spare or new_iterator()
  spare = nil
  return iterator, t, nil
end

local traversal = { orders = orders }

-- Keeps only the orders that sorting would not give again, so that a snapshot needs no others.
function traversal.end_run()
  if unfinished ~= 0 then forget_small_orders() end
  shared_order = first_shared_order
  for t, order in next, orders do
    if order.is_in_doubt then check(t, order) end
    order.may_check = true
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
  orders[t], small_orders[t] = order, nil
end

return traversal
