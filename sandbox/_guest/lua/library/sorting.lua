-- A `table.sort` that puts equal items in the same order in every process.
--
-- Lua's own may choose a pivot by the clock, once a list has more than 128 items. Such a list is
-- merged here instead, unless its equal items cannot be told apart.
local errors = ...

local math_type, tointeger, move, sort = math.type, math.tointeger, table.move, table.sort
local gsub, metatable_of = string.gsub, debug.getmetatable
local setmetatable, type = setmetatable, type

-- Lua's own refuses a list of TOO_LONG items or more.
local LONGEST_WITH_FIXED_PIVOTS, TOO_LONG = 128, (1 << 31) - 1
local RUN = 4

local function less_than(first, second) return first < second end

-- Returns whether `<` may find two of the items equal although they differ. If it cannot compare
-- them at all, the answer is no, so that the error is Lua's own.
local function may_have_visible_ties(list, count)
  local has_integer, has_whole_float = false, false
  for i = 1, count do
    local item = list[i]
    local kind = math_type(item)
    if kind == "integer" then has_integer = true
    elseif not kind then return type(item) == "table" and metatable_of(item) ~= nil
    elseif item ~= item or item == 0 and 1 / item < 0 then return true
    elseif item % 1 == 0 then has_whole_float = true end
  end
  return has_integer and has_whole_float
end

-- Items are compared as they are copied, so that a length which `__len` made up fails at once.
local function sorted_runs(list, count, less)
  local runs = {}
  for start = 1, count, RUN do
    local stop = start + RUN - 1
    for i = start, stop < count and stop or count do
      local item, at = list[i], i
      while at > start and less(item, runs[at - 1]) do runs[at], at = runs[at - 1], at - 1 end
      runs[at] = item
    end
  end
  return runs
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

-- Returns false, with the list as it was, if `less` contradicts itself.
local function merge_sort(list, count, less)
  local first = list[1]
  if less(first, first) then return false end
  local from, to, width = sorted_runs(list, count, less), {}, RUN
  while width < count do
    for start = 1, count, 2 * width do
      local middle, stop = start + width - 1, start + 2 * width - 1
      if middle >= count then move(from, start, count, start, to)
      else merge(from, to, start, middle, stop < count and stop or count, less) end
    end
    from, to, width = to, from, 2 * width
  end
  for i = 2, count do
    if less(from[i], from[i - 1]) then return false end
  end
  move(from, 1, count, 1, list)
  return true
end

local function sort_table(list, less)
  local length = #list
  if metatable_of(list) then -- `__len` is called only once
    local function known_length() return length end
    list = setmetatable({}, { __index = list, __newindex = list, __len = known_length })
  end
  local count, is_sorted = tointeger(length), false
  if count and count > LONGEST_WITH_FIXED_PIVOTS and count < TOO_LONG
    and (type(less) == "function" or less == nil and may_have_visible_ties(list, count)) then
    -- A comparison cannot yield in Lua's own `sort`, and nor can it inside `gsub`.
    gsub("", "", function() is_sorted = merge_sort(list, count, less or less_than) end)
  end
  -- This also decides what comes of wrong arguments, and of a comparison that is not an order.
  if not is_sorted then sort(list, less) end
end

function table.sort(...)
  errors.call_as("table.sort", type((...)) == "table" and sort_table or sort, ...)
end
