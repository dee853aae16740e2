-- Saves variables as bytes that a fresh guest can restore, with their aliases and cycles.
--
-- A snapshot is a sequence of name, value, name, value. Each of those starts with a letter:
--   i  an integer     f  a float     s  a string     T  true     F  false     0  json.null
--   n  a host function, a namespace or a value of the setup's, by its name
--   t  a table
--   m  a table that stays a map, even if it is empty or has the keys 1..n
--   k  a table of a kind that the prelude added, with the name of that kind
--   r  a reference to the nth table in the snapshot
-- After t, m or k come the table's keys and values, and then ".". A "." in place of a value
-- says that the key is one of a map's null fields.
--
-- Snapshots are stored and read by later versions, so every letter must stay readable.
local values = ...

local pack, sub, unpack = string.pack, string.sub, string.unpack
local concat, math_type, metatable_of = table.concat, math.type, debug.getmetatable
local error, next, pcall, rawequal, rawset, type = error, next, pcall, rawequal, rawset, type
local null, maps, names, kinds = values.null, values.maps, values.names, values.kinds

local NOT_DATA, NO_ROOM = {}, {}
local MAX_DEPTH = 1000
local snapshot = {}
-- The names of the setup's values, in both directions.
local alias_of, by_alias = {}, {}

-- Writes one variable. Tables that it meets for the first time are added to `tables` and `index`.
local function write(name, value, room, tables, index)
  local add, result = values.buffer()

  local function put(v, depth)
    local kind, piece = type(v), nil
    if kind == "string" then
      if #v > room then error(NO_ROOM) end
      piece = pack("<c1s4", "s", v)
    elseif kind == "number" then
      piece = math_type(v) == "integer" and pack("<c1j", "i", v) or pack("<c1n", "f", v)
    elseif kind == "boolean" then piece = v and "T" or "F"
    elseif kind == "nil" then piece = "."
    elseif rawequal(v, null) then piece = "0"
    elseif names[v] then piece = pack("<c1s4", "n", names[v])
    elseif alias_of[v] then piece = pack("<c1s4", "n", alias_of[v])
    elseif index[v] then piece = pack("<c1j", "r", index[v])
    elseif kind == "table" and depth < MAX_DEPTH then
      local metatable, map = metatable_of(v), maps[v]
      if metatable and not kinds[metatable] then error(NOT_DATA) end
      tables[#tables + 1] = v
      index[v] = #tables
      add(metatable and pack("<c1s4", "k", kinds[metatable].name) or map and "m" or "t")
      if map and map ~= true then
        for key in next, map do
          put(key, depth + 1)
          put(nil)
        end
      end
      for key, item in next, v do
        put(key, depth + 1)
        put(item, depth + 1)
      end
      piece, room = ".", room - 1
    else error(NOT_DATA) end
    room = room - #piece
    if room < 0 then error(NO_ROOM) end
    add(piece)
  end

  put(name, 0)
  put(value, 0)
  return result()
end

-- Has snapshots refer by name to a value that every guest has. Its first alias is the one written.
function snapshot.add_alias(alias, value)
  alias_of[value], by_alias[alias] = alias_of[value] or alias, value
end

function snapshot.stop_using_alias(value) alias_of[value] = nil end

-- Encodes the contents of a table that has an alias. Returns nil unless they are data that fits.
function snapshot.encode(value, room)
  local alias = alias_of[value]
  alias_of[value] = nil
  local ok, data = pcall(write, "", value, room, {}, {})
  alias_of[value] = alias
  return ok and data or nil
end

-- Returns the bytes, the names in them, the names left out, and whether any of those did not fit.
function snapshot.save(variables, room)
  local saved, kept, lost, overflowed, tables, index = {}, {}, {}, false, {}, {}
  for name, value in next, variables do
    local known = #tables
    local ok, data = pcall(write, name, value, room, tables, index)
    if ok then
      saved[#saved + 1], kept[#kept + 1], room = data, name, room - #data
    else
      lost[#lost + 1], overflowed = name, overflowed or data ~= NOT_DATA
      for i = #tables, known + 1, -1 do index[tables[i]], tables[i] = nil, nil end
    end
  end
  return concat(saved), kept, lost, overflowed
end

local FORMATS = { i = "<j", f = "<n", s = "<s4", n = "<s4", r = "<j", k = "<s4" }

local function find(registry, matches)
  for key, entry in next, registry do
    if matches(entry) then return key end
  end
end

function snapshot.restore(data, globals)
  local at, tables = 1, {}

  local function read()
    local letter, payload = sub(data, at, at), nil
    at = at + 1
    if FORMATS[letter] then payload, at = unpack(FORMATS[letter], data, at) end
    if letter == "i" or letter == "f" or letter == "s" then return payload
    elseif letter == "T" or letter == "F" then return letter == "T"
    elseif letter == "0" then return null
    elseif letter == "r" then return tables[payload]
    elseif letter == "n" then -- a stored snapshot may name a function that no longer exists
      return by_alias[payload] or find(names, function(name) return name == payload end) or null
    elseif letter == "." or letter == "" then return nil end
    local t, nulls = {}, nil
    tables[#tables + 1] = t
    for key in read do
      local item = read()
      if item == nil then
        nulls = nulls or {}
        nulls[key] = true
      else t[key] = item end
    end
    maps[t] = nulls or letter == "m" or nil
    return setmetatable(t, payload and find(kinds, function(kind) return kind.name == payload end))
  end

  for name in read do rawset(globals, name, (read())) end
end

return snapshot
