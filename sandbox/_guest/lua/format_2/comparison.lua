-- Tells whether two sets of variables hold the same data, with the same aliases and cycles.
local values, keys = ...

local is_object, sorted = keys.is_object, keys.sorted
local math_type, metatable_of = math.type, debug.getmetatable
local next, rawequal, rawget, type = next, rawequal, rawget, type
local maps = values.maps

local NONE = {}

local function same_numbers(first, second)
  if math_type(first) ~= math_type(second) then return false end
  if first ~= first then return second ~= second end
  return first == second and (first ~= 0 or 1 / first == 1 / second)
end

local function null_keys(t) return type(maps[t]) == "table" and maps[t] or NONE end

local function object_keys(t)
  local objects = {}
  for _, key in next, (sorted(t)) do
    if is_object(key) then objects[#objects + 1] = key end
  end
  return objects
end

return function(first_variables, second_variables)
  -- Each table of the first set is paired with one of the second, and later they are compared.
  local partners, is_taken, pending, keyed_by_objects = {}, {}, {}, {}

  local function pair(first, second)
    if type(first) == "number" then return same_numbers(first, second) end
    if type(first) ~= "table" or type(second) ~= "table" then return rawequal(first, second) end
    if rawequal(first, second) then return true end  -- a snapshot refers to it by its name
    if partners[first] or is_taken[second] then return rawequal(partners[first], second) end
    partners[first], is_taken[second], pending[#pending + 1] = second, true, first
    return true
  end

  local function same_entries(first, second)
    local balance, has_objects = 0, false
    for key, item in next, first do
      balance = balance + 1
      if is_object(key) then has_objects = true
      elseif not pair(item, rawget(second, key)) then return false end
    end
    for _ in next, second do balance = balance - 1 end
    if has_objects then keyed_by_objects[#keyed_by_objects + 1] = { first, second } end
    return balance == 0
  end

  -- This comes last, so that most keys have been paired by way of other tables. Those that have
  -- not are paired in their order.
  local function same_object_entries(first, second)
    local others, at = object_keys(second), 1
    for _, key in next, object_keys(first) do
      local other = partners[key] or rawget(second, key) ~= nil and key
      if not other then
        while is_taken[others[at]] or rawget(first, others[at]) ~= nil do at = at + 1 end
        other = others[at]
      end
      if not (pair(key, other) and pair(rawget(first, key), rawget(second, other))) then
        return false
      end
    end
    return true
  end

  local function same_tables(first, second)
    return rawequal(metatable_of(first), metatable_of(second))
      and not maps[first] == not maps[second]
      and same_entries(null_keys(first), null_keys(second))
      and same_entries(first, second)
  end

  pair(first_variables, second_variables)
  while pending[1] or keyed_by_objects[1] do
    local list = pending[1] and pending or keyed_by_objects
    local item = list[#list]
    list[#list] = nil
    if list == pending then
      if not same_tables(item, partners[item]) then return false end
    elseif not same_object_entries(item[1], item[2]) then return false end
  end
  return true
end
