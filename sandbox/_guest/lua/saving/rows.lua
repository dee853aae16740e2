-- Compiles a loop that collects the values of tables which have the same keys and the same kinds.
--
-- Large data is mostly such rows, and the writer's general loop is slower for them. A value's kind
-- is its letter, or b for a boolean. Booleans make the rows' letters differ, so for each one the
-- loop adds a piece of those letters to the list `pieces`.
local maps, originals, traversal = ...

local gsub, match, rep, sub = string.gsub, string.match, string.rep, string.sub
local concat, load, math_type, metatable_of = table.concat, load, math.type, debug.getmetatable

-- A row's new tables are compared with each other in pairs.
local MOST_TABLES = 4
local LOOP = [[
local keys, map, pieces, maps, orders, parent_of, places, math_type, metatable_of = ...
local next, rawequal, type = next, rawequal, type
$keys
return function(queue, first, last, arguments, at, queued, base)
  local piece = 0
  for number = first, last do
    local t, key = queue[number], nil
    if metatable_of(t) or maps[t] ~= map or orders[t] then return number - first, at, queued end
    $steps
    $reads
    if key ~= nil $tests then return number - first, at, queued end
    $writes
    at = at + $arguments
  end
  return last - first + 1, at, queued
end]]
-- In these, @ stands for the value's variable, and ? for its place among the row's arguments. { and
-- } stand for the letters before and after it in its piece.
local TESTS = {
  i = 'math_type(@) ~= "integer"', f = 'math_type(@) ~= "float"', b = "@ ~= true and @ ~= false",
  s = 'type(@) ~= "string" or #@ > 40', t = 'type(@) ~= "table" or places[@] or parent_of[@]',
}
local ARGUMENT = "arguments[at + ?] = @"
local WRITES = {
  i = ARGUMENT, f = ARGUMENT, s = ARGUMENT,
  b = 'piece = piece + 1 pieces[piece] = @ and "{T}" or "{F}"',
  t = "queued = queued + 1 places[@], queue[queued] = base + queued, @",
}

-- Returns the loop, or false if there is none for these kinds. The loop stops at the first table
-- that differs. It returns how many it has taken, and the new values of `at` and `queued`.
return function(keys, kinds, map, pieces, places)
  local declared, reads, tests, writes, tables, arguments = {}, {}, {}, {}, {}, 0
  for i = 1, #keys do
    local letter, value = sub(kinds, i, i), "v" .. i
    if not TESTS[letter] or #tables > MOST_TABLES then return false end
    if WRITES[letter] == ARGUMENT then arguments = arguments + 1 end
    local before, after = match(sub(kinds, 1, i - 1), "^[^b]*$"), match(kinds, "^[^b]*", i + 1)
    local names = { ["@"] = value, ["?"] = arguments, ["{"] = before or "", ["}"] = after }
    declared[i] = "local k" .. i .. " = keys[" .. i .. "]"
    reads[i] = "local " .. value .. " = t[k" .. i .. "]"
    tests[i] = "or " .. gsub(TESTS[letter], "@", names)
    writes[i] = gsub(WRITES[letter], "[@?{}]", names)
    if letter == "t" then
      for _, other in ipairs(tables) do
        tests[i] = tests[i] .. " or rawequal(" .. value .. ", " .. other .. ")"
      end
      tables[#tables + 1] = value
    end
  end
  -- The writer takes the length of each list, for the reason that it gives.
  if keys[1] == 1 then reads[#reads + 1] = "local _ = #t" end
  local source = gsub(LOOP, "%$(%a+)", {
    -- A table that has all these keys has no others if one more step of `next` ends it.
    steps = rep("key = next(t, key) ", #keys + 1),
    keys = concat(declared, " "), reads = concat(reads, " "),
    tests = concat(tests, " "), writes = concat(writes, " "), arguments = arguments,
  })
  return load(source, "=sandbox", "t")(
    keys, map, pieces, maps, traversal.orders, originals.parent_of, places, math_type, metatable_of)
end
