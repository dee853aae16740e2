-- Converts Lua values to and from MessagePack.
--
-- Snippets can change the `string` table, so this file keeps its own references to the library and
-- never calls a method on a string. It reads tables with raw access, so that no metamethod runs.
-- A host function or namespace is encoded as its name in `names`.
local bounds, host, names, keys = ...

local byte, char, sub = string.byte, string.char, string.sub
local pack, unpack = string.pack, string.unpack
local concat, math_type, utf8_len = table.concat, math.type, utf8.len
local metatable_of, sorted_keys = debug.getmetatable, keys.sorted
local error, next, rawget, tostring, type = error, next, rawget, tostring, type

local values = {}

-- json.null represents the host's None inside a list, where nil would end the list.
local null = setmetatable({}, {
  __tostring = function() return "null" end,
  __newindex = function() error("json.null cannot be changed", 2) end,
  __metatable = "json.null",
})
-- The tables that were decoded from maps. They are encoded as maps even if empty or keyed 1..n.
-- Each maps to `true`, or to the set of its keys whose value was null. Those keys are kept outside
-- the table, so that they read as nil and the table needs no metatable.
local maps = setmetatable({}, { __mode = "k" })
-- The prelude's kinds of data, by metatable: { name = ..., length = ... }.
local kinds = {}
values.null, values.maps, values.names, values.kinds = null, maps, names, kinds

-- Returns one function that appends a piece of text, and one that returns the whole text. Pieces
-- are joined in batches, because many small strings take much more memory than their contents.
function values.buffer()
  local chunks, pieces, count = {}, {}, 0
  local function add(piece)
    count = count + 1
    pieces[count] = piece
    if count == 1024 then chunks[#chunks + 1], count = concat(pieces), 0 end
  end
  local function result()
    chunks[#chunks + 1] = concat(pieces, "", 1, count)
    return concat(chunks)
  end
  return add, result
end

local function with_nulls(map, null_keys)
  local entries = {}
  for key in next, null_keys do entries[key] = null end
  for key, item in next, map do entries[key] = item end
  return entries
end

-- Returns the entries to encode for a table, their number, and whether they form a list.
local function contents(t)
  local kind = kinds[metatable_of(t)]
  if kind then return t, kind.length, true end
  local map = maps[t]
  if map and map ~= true then t = with_nulls(t, map) end
  local count, highest, is_list = 0, 0, not map
  for key in next, t do
    count = count + 1
    if is_list then
      if math_type(key) ~= "integer" or key < 1 then is_list = false
      elseif key > highest then highest = key end
    end
  end
  return t, count, is_list and highest == count
end

-- Encodes `value`. Given a `count`, it encodes that many items of `value` as a list, nils included.
-- With `or_text`, a value that has no plain form becomes its tostring() instead of an error.
-- With `no_names`, a host function or namespace is an error too.
function values.encode(value, count, or_text, no_names)
  if value == nil then return "\xc0" end
  if math_type(value) == "integer" then return pack(">Bi8", 0xd3, value) end
  local add, result = values.buffer()
  local size, elements, open = 0, 0, {}
  local put

  local function not_plain(v, what)
    if not or_text then
      error(what .. " is not plain data: use nil, booleans, numbers, strings or tables", 0)
    end
    put(tostring(v))
  end

  local function put_table(t, depth, entries, length, is_list)
    if open[t] then error(bounds.CYCLE, 0) end
    if depth > bounds.VALUE_DEPTH then error(bounds.TOO_DEEP, 0) end
    elements = elements + length
    if elements > bounds.VALUE_ELEMENTS then error(bounds.TOO_MANY, 0) end
    open[t] = true
    if length < 16 then add(char((is_list and 0x90 or 0x80) + length))
    else add(pack(">BI4", is_list and 0xdd or 0xdf, length)) end
    if is_list then
      for i = 1, length do put(rawget(entries, i), depth + 1) end
    else
      local ordered = sorted_keys(entries)
      for i = 1, length do
        local key = ordered[i]
        if type(key) == "table" and not names[key] and not rawequal(key, null) then
          not_plain(key, "a table used as a key")
        elseif type(key) == "boolean" and rawget(entries, key and 1 or 0) ~= nil then
          error(
            "two keys of a map have the same plain form: to the host, true is 1 and false is 0", 0)
        else put(key) end
        put(rawget(entries, key), depth + 1)
      end
    end
    open[t] = nil
  end

  function put(v, depth)
    local kind = type(v)
    if kind == "string" then
      local length = #v
      size = size + length
      if size > bounds.VALUE_SIZE then error(bounds.TOO_LARGE, 0) end
      if not utf8_len(v) then add(pack(">BI4", 0xc6, length))
      elseif length < 32 then add(char(0xa0 + length))
      else add(pack(">BI4", 0xdb, length)) end
      add(v)
    elseif kind == "number" then
      if math_type(v) == "float" then add(pack(">Bd", 0xcb, v))
      elseif v >= 0 and v < 128 then add(char(v))
      else add(pack(">Bi8", 0xd3, v)) end
    elseif kind == "boolean" then add(v and "\xc3" or "\xc2")
    elseif kind == "nil" or rawequal(v, null) then add("\xc0")
    elseif names[v] and no_names then not_plain(v, names[v])
    elseif names[v] then put(names[v])
    elseif kind == "table" then put_table(v, depth, contents(v))
    else not_plain(v, "a " .. (kind == "thread" and "coroutine" or kind)) end
  end

  if count then put_table(value, 0, value, count, true) else put(value, 1) end
  local packed = result()
  if #packed > bounds.VALUE_SIZE then error(bounds.TOO_LARGE, 0) end
  return packed
end

local FORMATS = {
  [0xc4] = ">s1", [0xc5] = ">s2", [0xc6] = ">s4", [0xd9] = ">s1", [0xda] = ">s2", [0xdb] = ">s4",
  [0xca] = ">f", [0xcb] = ">d", [0xcc] = ">I1", [0xcd] = ">I2", [0xce] = ">I4",
  [0xd0] = ">i1", [0xd1] = ">i2", [0xd2] = ">i4", [0xd3] = ">i8",
}
local COUNTS = { [0xdc] = ">I2", [0xdd] = ">I4", [0xde] = ">I2", [0xdf] = ">I4" }
local EXTENSIONS = { [0xc7] = ">I1", [0xc8] = ">I2", [0xc9] = ">I4" }
local TOO_WIDE = "an integer beyond 64 bits does not fit in Lua: pass it as text"
local SAME_KEY = "two keys of a map are the same in Lua, where bytes are text "
  .. "and a lone surrogate is U+FFFD"
local read

local function read_list(data, at, count)
  local list = {}
  for i = 1, count do
    local item
    item, at = read(data, at)
    if item == nil then item = null end
    list[i] = item
  end
  return list, at
end

local function read_map(data, at, count)
  local map, nulls = {}, nil
  for _ = 1, count do
    local key, item
    -- Nearly every key is a short string, which is faster to read here than with a call.
    local length = byte(data, at) - 0xa0
    if length >= 0 and length < 32 then key, at = sub(data, at + 1, at + length), at + length + 1
    else key, at = read(data, at) end
    if key == nil then key = null end
    item, at = read(data, at)
    if map[key] ~= nil or nulls and nulls[key] then error(SAME_KEY, 0) end
    if item == nil then
      nulls = nulls or {}
      nulls[key] = true
    else map[key] = item end
  end
  maps[map] = nulls or true
  return map, at
end

local function read_extension(data, at, tag)
  local start, length = at, 1 << (tag - 0xd4)
  if EXTENSIONS[tag] then length, start = unpack(EXTENSIONS[tag], data, at) end
  if byte(data, start) == bounds.BIG_INTEGER then error(TOO_WIDE, 0) end
  local text = sub(data, start + 1, start + length)
  if not utf8_len(text) then text = host.ask("replace_surrogates", text) end
  return text, start + length + 1
end

function read(data, at)
  local tag = byte(data, at)
  at = at + 1
  if tag < 0x80 then return tag, at
  elseif tag < 0x90 then return read_map(data, at, tag - 0x80)
  elseif tag < 0xa0 then return read_list(data, at, tag - 0x90)
  elseif tag < 0xc0 then return sub(data, at, at + tag - 0xa1), at + tag - 0xa0
  elseif tag >= 0xe0 then return tag - 0x100, at
  elseif FORMATS[tag] then return unpack(FORMATS[tag], data, at)
  elseif tag == 0xc0 then return nil, at
  elseif tag <= 0xc3 then return tag == 0xc3, at
  elseif COUNTS[tag] then
    local count, start = unpack(COUNTS[tag], data, at)
    return (tag < 0xde and read_list or read_map)(data, start, count)
  elseif tag == 0xcf then
    local number, after = unpack(">i8", data, at)
    if number < 0 then error(TOO_WIDE, 0) end
    return number, after
  end
  return read_extension(data, at, tag)
end

function values.decode(data)
  return (read(data, 1))
end

return values
