-- Encodes variables so that a fresh guest can restore them, with their aliases and cycles.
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
--
-- Snapshots are stored and read by later versions, so every letter must stay readable.
local values, make_writer = ...

local sub, unpack = string.sub, string.unpack
local next, pcall, rawequal, rawset, setmetatable = next, pcall, rawequal, rawset, setmetatable
local null, maps, names, kinds = values.null, values.maps, values.names, values.kinds

local snapshot = {}
-- The names of the setup's values, in both directions.
local alias_of, by_alias = {}, {}
local write, NOT_DATA = make_writer(values, alias_of)

-- Has snapshots refer by name to a value that every guest has. Its first alias is the one written.
function snapshot.add_alias(alias, value)
  alias_of[value], by_alias[alias] = alias_of[value] or alias, value
end

function snapshot.stop_using_alias(value) alias_of[value] = nil end

-- Encodes the contents of a table that has an alias. Returns nil unless they are data that fits.
function snapshot.encode(value, room)
  local alias = alias_of[value]
  alias_of[value] = nil
  local ok, data = pcall(write, "", value, room, 1, {}, {})
  alias_of[value] = alias
  return ok and data or nil
end

-- Returns a function that encodes the variables of one save, one after another. That function
-- returns a status, which is `ok`, `not data` or `no room`. After `ok` come the encoding, the
-- packed set of the variables that it refers to if there are any, and whether it has a named value.
function snapshot.encoder(variables)
  local number, places, owners = 0, {}, {}
  return function(name, room)
    if variables[name] == nil then return "not data" end
    number = number + 1
    local ok, data, refers_to, has_names =
      pcall(write, name, variables[name], room, number, places, owners)
    if not ok then return data == NOT_DATA and "not data" or "no room" end
    owners[number] = name
    return "ok", data, next(refers_to) and values.encode(refers_to), has_names
  end
end

local FORMATS = {
  i = "<j", f = "<n", s = "<s4", n = "<s4", k = "<s4", r = "<j", R = "<s4",
  ["="] = "<I3", ["#"] = "<I3",
}
local NEXT_INDEX = {}

local function find(registry, matches)
  for key, entry in next, registry do
    if matches(entry) then return key end
  end
end

-- Sets the variables of some encodings, which have been joined.
function snapshot.restore(data, globals)
  local at, tables, shapes, tables_of = 1, {}, {}, {}
  local read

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
      return by_alias[payload] or find(names, function(name) return name == payload end) or null
    elseif letter == "d" then
      read_shape()
      return read()
    elseif letter == "v" then
      tables, shapes = {}, {}
      local name = read()
      tables_of[name] = tables
      return name
    end
    local metatable = payload and find(kinds, function(kind) return kind.name == payload end)
    return setmetatable(read_table(letter == "m"), metatable)
  end

  for name in read do rawset(globals, name, (read())) end
end

return snapshot
