-- Reads the snapshots of formats 1 and 2, which held only data.
--
-- An encoding is "v", a name and a value. One in the older form is a sequence of names and values,
-- with no "v". Each name and each value starts with a letter:
--   i  an integer     f  a float     s  a string     T  true     F  false     0  json.null
--   n  a host function, a namespace or a value of the setup's, by its name
--   t  a table
--   m  a table that stays a map, even if it is empty or has the keys 1..n
--   k  a table of a kind that the prelude added, with the name of that kind
--   =  a table of the nth shape in the encoding
--   d  the definition of the next shape, and then the value itself
--   r  a reference to the nth table in the encoding
--   R  the name of an earlier variable, and a reference to the nth table in its encoding
--
-- After t, m or k come the table's keys and values, and then ".". A "." in place of a value says
-- that the key is one of a map's null fields. A "+" in place of a key is 1 the first time that it
-- comes in a table, 2 the second time, and so on. A "#" stands for "+=".
--
-- A shape is "t" or "m", then each key with the letter of its value, and then ".". A table of that
-- shape has the values whose letter is i, f or s without that letter. Those whose letter is "?"
-- follow them, as whole values.
local globals, host, values, keys, scope, originals = ...

local match, sub, unpack = string.match, string.sub, string.unpack
local metatable_of, setmetatable = debug.getmetatable, setmetatable
local next, pcall, rawequal, rawget, rawset, type = next, pcall, rawequal, rawget, rawset, type
local null, maps = values.null, values.maps
local is_object, sorted, same = keys.is_object, keys.sorted, originals.same

local FORMATS = {
  i = "<j", f = "<n", s = "<s4", n = "<s4", k = "<s4", r = "<j", R = "<s4",
  ["="] = "<I3", ["#"] = "<I3",
}
local NEXT_INDEX, MISSING = {}, {}

local function of_the_setup(alias)
  local name = match(alias, "^setup (.*)")
  local value = name and originals.child(globals, name)
  return value and is_object(value) and value
end

-- Sets the variables of some joined encodings. Returns whether any of them holds MISSING.
local function restore(data, variables)
  local at, tables, shapes, tables_of = 1, {}, {}, {}
  local read, has_missing

  local function read_letter()
    at = at + 1
    return sub(data, at - 1, at - 1)
  end

  local function read_table(is_map)
    local t, nulls, index = {}, nil, 0
    tables[#tables + 1] = t
    for key, record in read do
      local item = record or read()
      if rawequal(key, NEXT_INDEX) then index, t[index + 1] = index + 1, item
      elseif item == nil then
        nulls = nulls or {}
        nulls[key] = true
      else t[key] = item end
    end
    maps[t] = nulls or is_map or nil
    return t
  end

  local function read_shape()
    local shape = { is_map = read_letter() == "m" or nil, keys = {}, formats = {}, other_keys = {} }
    for key in read do
      local format = FORMATS[read_letter()]
      local keys = format and shape.keys or shape.other_keys
      keys[#keys + 1], shape.formats[#shape.formats + 1] = key, format
    end
    shapes[#shapes + 1] = shape
  end

  local function read_record(shape)
    local t, formats = {}, shape.formats
    tables[#tables + 1], maps[t] = t, shape.is_map
    for i, key in next, shape.keys do t[key], at = unpack(formats[i], data, at) end
    for _, key in next, shape.other_keys do t[key] = read() end
    return t
  end

  function read()
    local letter, payload = read_letter(), nil
    if FORMATS[letter] then payload, at = unpack(FORMATS[letter], data, at) end
    if letter == "i" or letter == "f" or letter == "s" then return payload
    elseif letter == "#" then return NEXT_INDEX, read_record(shapes[payload])
    elseif letter == "+" then return NEXT_INDEX
    elseif letter == "=" then return read_record(shapes[payload])
    elseif letter == "." or letter == "" then return nil
    elseif letter == "T" or letter == "F" then return letter == "T"
    elseif letter == "0" then return null
    elseif letter == "r" then return tables[payload]
    elseif letter == "R" then
      at = at + 8
      return tables_of[payload][(unpack("<j", data, at - 8))]
    elseif letter == "n" then -- a stored snapshot may name a function that no longer exists
      local found = of_the_setup(payload) or originals.child(originals.ROOT, "host " .. payload)
      has_missing = has_missing or not found
      return found or MISSING
    elseif letter == "d" then
      read_shape()
      return read()
    elseif letter == "v" then
      tables, shapes = {}, {}
      local name = read()
      tables_of[name] = tables
      return name
    end
    local metatable = payload and originals.child(originals.ROOT, "kind " .. payload)
    return setmetatable(read_table(letter == "m"), metatable)
  end

  for name in read do rawset(variables, name, (read())) end
  return has_missing
end

local format_2 = {}

local function holds_missing(value)
  local pending, seen = { { value } }, {}
  local function add(item)
    if type(item) == "table" and not seen[item] and not originals.parent_of[item] then
      seen[item], pending[#pending + 1] = true, item
    end
  end
  for _, t in ipairs(pending) do
    for key, item in next, t do
      add(key)
      add(item)
    end
  end
  return seen[MISSING]
end

-- Returns the joined names of the variables that hold something which this guest lacks.
function format_2.restore(data)
  local saved, lost = {}, {}
  local has_missing = restore(data, saved)
  for name, value in next, saved do
    if has_missing and holds_missing(value) then lost[name] = true
    else rawset(globals, name, value) end
  end
  return (scope.joined(lost))
end

-- Comparing ---------------------------------------------------------------------------------------

local function null_keys(t) return type(maps[t]) == "table" and maps[t] or {} end

local function object_keys(t)
  local objects = {}
  for _, key in next, (sorted(t)) do
    if is_object(key) then objects[#objects + 1] = key end
  end
  return objects
end

-- Returns whether two sets of variables hold the same data, with the same aliases and cycles.
local function are_same(first_variables, second_variables)
  -- Each table of the first set is paired with one of the second, and later they are compared.
  local partners, is_taken, pending, keyed_by_objects = {}, {}, {}, {}

  local function pair(first, second)
    if type(first) ~= "table" or type(second) ~= "table" then return same(first, second) end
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

local function equals(data, left_out)
  local live, saved = {}, {}
  restore(data, saved)
  for name, value in next, scope.variables() do
    local is_data = type(value) == "table" or not is_object(value)
    if saved[name] ~= nil or is_data and not originals.is_unchanged(globals, name, value) then
      live[name] = value
    end
  end
  for _, name in next, values.decode(left_out) do live[name], saved[name] = nil, nil end
  return are_same(live, saved)
end

-- Returns whether the variables, apart from some packed names, are those of some joined encodings.
function format_2.equals(data, left_out)
  local ok, same = pcall(equals, data, left_out)
  if not host.has_finalizers then collectgarbage() end
  return ok and same
end

return format_2
