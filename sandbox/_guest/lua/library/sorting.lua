-- A `table.sort` that puts equal items in the same order in every process.
--
-- Lua's own may choose a pivot by the clock, once a list has more than 128 items. Such a list is
-- merged here instead, unless its equal items cannot be told apart.
local math_type, move, sort = math.type, table.move, table.sort
local error, type = error, type

local LONGEST_WITH_FIXED_PIVOTS = 128
local RUN = 4

local function less_than(first, second) return first < second end

-- Returns whether the items are all strings, or numbers of which no two are equal but different.
local function has_no_visible_ties(list, count)
  if type(list[1]) == "string" then return true end  -- comparing it with a number is an error
  local has_integer, has_whole_float = false, false
  for i = 1, count do
    local item = list[i]
    local kind = math_type(item)
    if kind == "integer" then has_integer = true
    elseif not kind or item ~= item or item == 0 and 1 / item < 0 then return false
    elseif item % 1 == 0 then has_whole_float = true end
  end
  return not (has_integer and has_whole_float)
end

local function sort_runs(list, count, less)
  for start = 1, count, RUN do
    local stop = start + RUN - 1
    for i = start + 1, stop < count and stop or count do
      local item, at = list[i], i
      while at > start and less(item, list[at - 1]) do list[at], at = list[at - 1], at - 1 end
      list[at] = item
    end
  end
end

local function merge(from, to, start, middle, stop, less)
  local left, right, at = start, middle + 1, start
  local left_item, right_item = from[left], from[right]
  while true do
    if less(right_item, left_item) then
      to[at], at, right = right_item, at + 1, right + 1
      if right > stop then return move(from, left, middle, at, to) end
      right_item = from[right]
    else
      to[at], at, left = left_item, at + 1, left + 1
      if left > middle then return move(from, right, stop, at, to) end
      left_item = from[left]
    end
  end
end

local function merge_sort(list, count, less)
  local from, to, width = move(list, 1, count, 1, {}), {}, RUN
  sort_runs(from, count, less)
  while width < count do
    for start = 1, count, 2 * width do
      local middle, stop = start + width - 1, start + 2 * width - 1
      if middle >= count then move(from, start, count, start, to)
      else merge(from, to, start, middle, stop < count and stop or count, less) end
    end
    from, to, width = to, from, 2 * width
  end
  move(from, 1, count, 1, list)
end

function table.sort(list, less)
  if type(list) ~= "table" then
    error("bad argument #1 to 'sort' (table expected, got " .. type(list) .. ")", 2)
  end
  local count = #list
  if count > 1 and less ~= nil and type(less) ~= "function" then
    error("bad argument #2 to 'sort' (function expected, got " .. type(less) .. ")", 2)
  end
  if count <= LONGEST_WITH_FIXED_PIVOTS or not less and has_no_visible_ties(list, count) then
    sort(list, less)
  else merge_sort(list, count, less or less_than) end
end
