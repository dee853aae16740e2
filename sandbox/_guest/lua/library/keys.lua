-- Puts a table's keys in an order that is the same in every process, which Lua's own is not.
--
-- Positive integers come first, then other numbers, strings, false and true, each in rising order.
-- Last are tables, functions and coroutines, which only what they hold or map to can tell apart.
local names = ...

local concat, move, sort = table.concat, table.move, table.sort
local format, sub, getinfo, math_type = string.format, string.sub, debug.getinfo, math.type
local next, rawget, type = next, rawget, type

local DESCRIBED_FIELDS, DESCRIBED_LENGTH = 32, 100
local RANKS = { number = 2, string = 3, boolean = 4 }
local INDEX, OBJECT = 1, 5
local keys = {}

local function rank(key)
  if math_type(key) == "integer" and key > 0 then return INDEX end
  return RANKS[type(key)] or OBJECT
end

function keys.is_object(key) return not RANKS[type(key)] end

-- Returns whether one key comes before another. Of two objects, neither does.
function keys.precedes(first, second)
  local first_rank, second_rank = rank(first), rank(second)
  if first_rank ~= second_rank then return first_rank < second_rank end
  if first_rank == RANKS.boolean then return second and not first end
  return first_rank ~= OBJECT and first < second
end

local function describe(value, depth)
  local kind = type(value)
  if kind == "string" then return "s" .. sub(value, 1, DESCRIBED_LENGTH) end
  if math_type(value) == "integer" then return format("i%016x", value ~ (1 << 63)) end
  if kind == "number" then return format("f%a", value) end
  if kind == "boolean" then return value and "true" or "false" end
  if names[value] then return "n" .. names[value] end
  if kind == "function" then
    local info = getinfo(value, "S")
    return format("function %s %09d", info.short_src, info.linedefined)
  end
  if kind ~= "table" or depth == 0 then return kind end
  local fields = {}
  for key, item in next, value do
    if #fields == DESCRIBED_FIELDS then return "large table" end
    fields[#fields + 1] = describe(key, 0) .. "=" .. describe(item, depth - 1)
  end
  sort(fields)
  return "{" .. concat(fields, ",") .. "}"
end

local function sort_objects(objects, t)
  local descriptions = {}
  for i = 1, #objects do
    local object = objects[i]
    descriptions[object] = describe(object, 1) .. describe(rawget(t, object), 1)
  end
  sort(objects, function(first, second) return descriptions[first] < descriptions[second] end)
end

local function sort_mixed(list, count, t)
  local groups = {}
  for i = 1, count do
    local key_rank = rank(list[i])
    local group = groups[key_rank] or {}
    groups[key_rank], group[#group + 1] = group, list[i]
  end
  local at = 1
  for group_rank = INDEX, OBJECT do
    local group = groups[group_rank]
    if group then
      if group_rank == OBJECT then sort_objects(group, t)
      else sort(group, group_rank == RANKS.boolean and keys.precedes or nil) end
      move(group, 1, #group, at, list)
      at = at + #group
    end
  end
end

-- Returns a list of the keys of `t`, in order, and their number.
function keys.sorted(t)
  local list, count, all_strings = {}, 0, true
  for key in next, t do
    if type(key) ~= "string" then all_strings = false end
    list[count + 1], count = key, count + 1
  end
  if all_strings then sort(list) else sort_mixed(list, count, t) end
  return list, count
end

return keys
