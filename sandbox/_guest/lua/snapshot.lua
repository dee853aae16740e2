-- Encodes variables so that a fresh guest can restore them, with their aliases and cycles.
--
-- An encoding is "v", a name and a value. One in the older form is a sequence of names and values,
-- with no "v". Each name and each value starts with a letter:
--   i  an integer     f  a float     s  a string     T  true     F  false     0  json.null
--   n  a host function, a namespace or a value of the setup's, by its name
--   t  a table
--   m  a table that stays a map, even if it is empty or has the keys 1..n
--   k  a table of a kind that the prelude added, with the name of that kind
--   r  a reference to the nth table in the encoding
--   R  the name of an earlier variable, and a reference to the nth table in its encoding
-- After t, m or k come the table's keys and values, and then ".". A "." in place of a value
-- says that the key is one of a map's null fields. A key may also take a short form:
--   +  1 the first time that it comes in a table, 2 the second time, and so on
--   d  a string, which the next free byte from 128 up stands for in the rest of the encoding
--
-- Snapshots are stored and read by later versions, so every letter must stay readable.
local values = ...

local byte, char, sub = string.byte, string.char, string.sub
local pack, unpack = string.pack, string.unpack
local concat, unpack_list = table.concat, table.unpack
local math_type, metatable_of = math.type, debug.getmetatable
local error, next, pcall, rawequal, rawset, type = error, next, pcall, rawequal, rawset, type
local null, maps, names, kinds = values.null, values.maps, values.names, values.kinds

local NOT_DATA, NO_ROOM, NEXT = {}, {}, {}
local MAX_DEPTH = 1000
local NEXT_INDEX <const>, FIRST_CODE <const>, LAST_CODE <const> = byte("+"), 128, 255
-- A short key and its value's letter are packed as one number of two bytes.
local INTEGER, FLOAT, STRING, TABLE, MAP = byte("ifstm", 1, -1)
INTEGER, FLOAT, STRING = INTEGER << 8, FLOAT << 8, STRING << 8
-- Packing takes one call for so many arguments, because a call for each would take most of the time.
local BATCH <const> = 512
local snapshot = {}
-- The names of the setup's values, in both directions.
local alias_of, by_alias = {}, {}

-- Returns a variable's encoding, the set of the variables that it refers to, and whether it has a
-- named value. `places` maps each table that has been met to its variable's number, in the upper 32
-- bits, and its own. `owners` has the name for each number whose variable was saved.
local function write(name, value, room, number, places, owners)
  local chunks, size, text_size = { pack("<c2s4", "vs", name) }, 6 + #name, 0
  local formats, arguments, count = { [0] = "<" }, {}, 0
  local codes, next_code, place = {}, FIRST_CODE, number << 32
  local refers_to, has_names = {}, false
  local put

  local function flush()
    local chunk = pack(concat(formats, "", 0, count // 2), unpack_list(arguments, 1, count))
    chunks[#chunks + 1], size, count = chunk, size + #chunk, 0
    if size > room then error(NO_ROOM) end
  end

  local function add(format, first, second)
    if count >= BATCH then flush() end
    local n = count + 2
    count, formats[n // 2], arguments[n - 1], arguments[n] = n, format, first, second
  end

  local function add_text(letter, text)
    text_size = text_size + #text
    if text_size > room then error(NO_ROOM) end
    add("c1s4", letter, text)
  end

  local function put_key(key, depth)
    if type(key) ~= "string" or next_code > LAST_CODE then return put(key, depth) end
    codes[key], next_code = next_code, next_code + 1
    add_text("d", key)
  end

  -- `code` is the short form of the table's own key, if it has one.
  local function put_table(t, depth, code)
    local metatable, map = metatable_of(t), maps[t]
    if depth > MAX_DEPTH or metatable and not kinds[metatable] then error(NOT_DATA) end
    place = place + 1
    places[t] = place
    if code and not metatable then add("BB", code, map and MAP or TABLE)
    else
      if code then add("Bc0", code, "") end
      if metatable then add_text("k", kinds[metatable].name)
      else add("Bc0", map and MAP or TABLE, "") end
    end
    if map and map ~= true then
      for key in next, map do
        if codes[key] then add("Bc0", codes[key], "") else put_key(key, depth) end
        put(nil)
      end
    end
    -- The common cases are written out here, because this loop takes most of a save's time.
    local index = 1
    for key, item in next, t do
      local short = codes[key]
      if not short and key == index then short, index = NEXT_INDEX, index + 1 end
      local kind = short and (math_type(item) or type(item))
      if count >= BATCH then flush() end
      local n = count + 2
      if kind == "integer" then
        count, formats[n // 2], arguments[n - 1], arguments[n] = n, "I2j", short + INTEGER, item
      elseif kind == "string" then
        text_size = text_size + #item
        if text_size > room then error(NO_ROOM) end
        count, formats[n // 2], arguments[n - 1], arguments[n] = n, "I2s4", short + STRING, item
      elseif kind == "float" then
        count, formats[n // 2], arguments[n - 1], arguments[n] = n, "I2n", short + FLOAT, item
      elseif kind == "table" and not (places[item] or names[item] or alias_of[item])
        and not rawequal(item, null) then
        put_table(item, depth + 1, short)
      else
        if short then add("Bc0", short, "") else put_key(key, depth) end
        put(item, depth)
      end
    end
    add("c1c0", ".", "")
  end

  -- `depth` is that of the table that holds the value.
  function put(v, depth)
    local kind = math_type(v) or type(v)
    if kind == "string" then return add_text("s", v)
    elseif kind == "integer" then return add("c1j", "i", v)
    elseif kind == "float" then return add("c1n", "f", v)
    elseif kind == "boolean" then return add("c1c0", v and "T" or "F", "")
    elseif kind == "nil" then return add("c1c0", ".", "")
    elseif rawequal(v, null) then return add("c1c0", "0", "")
    elseif names[v] or alias_of[v] then
      has_names = true
      return add_text("n", names[v] or alias_of[v])
    elseif kind ~= "table" then error(NOT_DATA) end
    local found = places[v] or 0
    local owner = owners[found >> 32]
    if found >> 32 == number then add("c1j", "r", found & 0xffffffff)
    elseif owner then
      refers_to[owner] = true
      add_text("R", owner)
      add("jc0", found & 0xffffffff, "")
    else put_table(v, depth + 1) end
  end

  put(value, 0)
  flush()
  return concat(chunks), refers_to, has_names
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
  local ok, data = pcall(write, "", value, room, 1, {}, {})
  alias_of[value] = alias
  return ok and data or nil
end

-- Returns a function that encodes the variables of one save, one after another. That function
-- returns a status, which is `ok`, `not data` or `no room`. After `ok` come the encoding, the packed
-- set of the variables that it refers to if there are any, and whether it has a named value.
function snapshot.writer(variables)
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

local FORMATS = { i = "<j", f = "<n", s = "<s4", n = "<s4", r = "<j", k = "<s4", d = "<s4", R = "<s4" }

local function find(registry, matches)
  for key, entry in next, registry do
    if matches(entry) then return key end
  end
end

-- Sets the variables of some encodings, which have been joined.
function snapshot.restore(data, globals)
  local at, tables, tables_of, short_keys, next_code = 1, {}, {}, {}, FIRST_CODE

  local function read()
    local letter, payload = sub(data, at, at), nil
    at = at + 1
    if short_keys[letter] then return short_keys[letter] end
    if FORMATS[letter] then payload, at = unpack(FORMATS[letter], data, at) end
    if letter == "i" or letter == "f" or letter == "s" then return payload
    elseif letter == "+" then return NEXT
    elseif letter == "." or letter == "" then return nil
    elseif letter == "T" or letter == "F" then return letter == "T"
    elseif letter == "0" then return null
    elseif letter == "r" then return tables[payload]
    elseif letter == "R" then
      at = at + 8
      return tables_of[payload][(unpack("<j", data, at - 8))]
    elseif letter == "d" then
      short_keys[char(next_code)], next_code = payload, next_code + 1
      return payload
    elseif letter == "v" then
      tables, short_keys, next_code = {}, {}, FIRST_CODE
      local name = read()
      tables_of[name] = tables
      return name
    elseif letter == "n" then -- a stored snapshot may name a function that no longer exists
      return by_alias[payload] or find(names, function(name) return name == payload end) or null
    end
    local t, nulls, index = {}, nil, 0
    tables[#tables + 1] = t
    for key in read do
      local item = read()
      if rawequal(key, NEXT) then index, t[index + 1] = index + 1, item
      elseif item == nil then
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
