-- Converts Lua values to and from MessagePack.
--
-- Snippets can change the `string` table, so this file keeps its own references to the library and
-- never calls a method on a string. It reads a table that has a metatable with raw access, so that
-- no metamethod runs.
-- A host function or namespace is encoded as its name in `names`.
local bounds, host, names, keys, shape_finder = ...

local byte, char, sub = string.byte, string.char, string.sub
local pack, unpack = string.pack, string.unpack
local concat, math_type, utf8_len = table.concat, math.type, utf8.len
local metatable_of, sorted_keys = debug.getmetatable, keys.sorted
local error, next, rawget, tostring, type = error, next, rawget, tostring, type

local VALUE_DEPTH, VALUE_ELEMENTS, VALUE_SIZE =
  bounds.VALUE_DEPTH, bounds.VALUE_ELEMENTS, bounds.VALUE_SIZE
local PIECES_PER_CHUNK, LONG_PIECE = 1024, 1024
local FEW_ELEMENTS = 32
-- These bound the memory that each of the encoder's caches takes.
local CACHED_STRINGS, LONGEST_CACHED_STRING = 1024, 100
local TRUE_IS_ONE =
  "two keys of a map have the same plain form: to the host, true is 1 and false is 0"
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

local function with_nulls(map, null_keys)
  local entries = {}
  for key in next, null_keys do entries[key] = null end
  for key, item in next, map do entries[key] = item end
  return entries
end

-- Returns the number of a table's entries, and whether their keys are 1 to that number.
local function measure(t)
  local count, highest, is_list = 0, 0, true
  for key in next, t do
    count = count + 1
    if is_list and key ~= count then
      if math_type(key) ~= "integer" or key < 1 then is_list = false
      elseif key > highest then highest = key end
    end
  end
  return count, is_list and highest <= count
end

local BYTES = {}
for code = 0, 255 do BYTES[code] = char(code) end
local SMALL_INTEGERS = table.move(BYTES, 0, 127, 0, {})

local function constants() return { [true] = "\xc3", [false] = "\xc2", [null] = "\xc0" } end

local CONSTANTS = constants()

local function wide_integer(number)
  if number >> 16 == 0 then return char(0xcd, number >> 8, number & 0xff) end
  return pack(">Bi8", 0xd3, number)
end

local function string_header(text)
  local length = #text
  if not utf8_len(text) then return pack(">BI4", 0xc6, length) end
  if length < 32 then return BYTES[0xa0 + length] end
  return length < 256 and char(0xd9, length) or pack(">BI4", 0xdb, length)
end

local function table_header(length, is_list)
  if length < 16 then return BYTES[(is_list and 0x90 or 0x80) + length] end
  return pack(">BI4", is_list and 0xdd or 0xdf, length)
end

-- A shape is what the maps with one set of string keys share, so that those keys are sorted and
-- encoded only once. It has the `keys` in order, and the `prefixes`, which are the bytes that come
-- before each key's value.
local function new_shape(t)
  local ordered, length = sorted_keys(t)
  if length == 0 then return false end
  local prefixes = {}
  for i = 1, length do prefixes[i] = string_header(ordered[i]) .. ordered[i] end
  prefixes[1] = table_header(length, false) .. prefixes[1]
  return { keys = ordered, prefixes = prefixes }
end

local function is_short_text(key) return type(key) == "string" and #key <= LONGEST_CACHED_STRING end

-- Encodes `value`. Given a `count`, it encodes that many items of `value` as a list, nils included.
-- With `or_text`, a value that has no plain form becomes its tostring() instead of an error.
-- With `no_names`, a host function or namespace is an error too.
function values.encode(value, count, or_text, no_names)
  if value == nil then return "\xc0" end
  if math_type(value) == "integer" then return pack(">Bi8", 0xd3, value) end
  -- Pieces are joined into chunks, because many small strings take far more memory than their text.
  local chunks, pieces, last = {}, {}, 0
  local size, elements, open = 0, 0, {}
  -- `known` maps values to their encodings. Only a large value gets shapes, and known strings.
  local known, room_for_texts, shape_of = CONSTANTS, 0, nil
  local put

  local function end_chunk()
    local chunk = concat(pieces, "", 1, last)
    chunks[#chunks + 1], last, size = chunk, 0, size + #chunk
    if size > VALUE_SIZE then error(bounds.TOO_LARGE, 0) end
  end

  local function not_plain(v, what)
    if not or_text then
      error(what .. " is not plain data: use nil, booleans, numbers, strings or tables", 0)
    end
    put(tostring(v))
  end

  local function put_entries(entries, depth, length)
    local ordered = sorted_keys(entries)
    for i = 1, length do
      local key = ordered[i]
      if type(key) == "table" and not names[key] and not rawequal(key, null) then
        not_plain(key, "a table used as a key")
      elseif type(key) == "boolean" and rawget(entries, key and 1 or 0) ~= nil then
        error(TRUE_IS_ONE, 0)
      else put(key) end
      put(rawget(entries, key), depth + 1)
    end
  end

  -- Given a `length`, the table is a list of that many items.
  local function put_table(t, depth, length)
    if open[t] then error(bounds.CYCLE, 0) end
    if depth > VALUE_DEPTH then error(bounds.TOO_DEEP, 0) end
    local entries, is_list, shape = t, true, nil
    if not length then
      local map = maps[t]
      if map and map ~= true then entries = with_nulls(t, map) end
      shape = shape_of and shape_of(entries)
      if shape then length = #shape.keys else length, is_list = measure(entries) end
      is_list = is_list and not map
    end
    elements = elements + length
    if elements > VALUE_ELEMENTS then error(bounds.TOO_MANY, 0) end
    if shape then -- known values and integers are written here, which saves a call for each
      local ordered, prefixes, at = shape.keys, shape.prefixes, last
      for i = 1, length do
        local item = entries[ordered[i]]
        local piece = known[item]
          or math_type(item) == "integer" and (SMALL_INTEGERS[item] or wide_integer(item))
        pieces[at + 1], pieces[at + 2], at = prefixes[i], piece, at + 2
        if not piece then
          last, open[t] = at - 1, true
          put(item, depth + 1)
          at, open[t] = last, nil
        end
      end
      last = at
      return
    end
    if elements > FEW_ELEMENTS and not shape_of then
      shape_of = shape_finder(CACHED_STRINGS, is_short_text, new_shape)
      known, room_for_texts = constants(), CACHED_STRINGS
    end
    open[t], last = true, last + 1
    pieces[last] = table_header(length, is_list)
    if is_list then
      for i = 1, length do put(rawget(t, i), depth + 1) end
    else put_entries(entries, depth, length) end
    open[t] = nil
  end

  function put(v, depth)
    if last >= PIECES_PER_CHUNK then end_chunk() end
    local kind, piece = type(v), nil
    if kind == "string" then
      local header, length = string_header(v), #v
      if size + length > VALUE_SIZE then error(bounds.TOO_LARGE, 0) end
      if room_for_texts > 0 and length <= LONGEST_CACHED_STRING and not known[v] then
        known[v], room_for_texts = header .. v, room_for_texts - 1
      end
      pieces[last + 1], pieces[last + 2], last = header, v, last + 2
      if length > LONG_PIECE then end_chunk() end
      return
    elseif kind == "number" then
      if math_type(v) == "float" then piece = pack(">Bd", 0xcb, v)
      else piece = SMALL_INTEGERS[v] or wide_integer(v) end
    elseif CONSTANTS[v] then piece = CONSTANTS[v]
    elseif kind == "nil" then piece = "\xc0"
    elseif names[v] then
      if no_names then return not_plain(v, names[v]) end
      return put(names[v])
    elseif kind == "table" then
      local list_kind = kinds[metatable_of(v)]
      return put_table(v, depth, list_kind and list_kind.length)
    else return not_plain(v, "a " .. (kind == "thread" and "coroutine" or kind)) end
    last = last + 1
    pieces[last] = piece
  end

  if count then put_table(value, 0, count) else put(value, 1) end
  end_chunk()
  return concat(chunks)
end

local FORMATS = {
  [0xc4] = ">s1", [0xc5] = ">s2", [0xc6] = ">s4", [0xd9] = ">s1", [0xda] = ">s2", [0xdb] = ">s4",
  [0xca] = ">f", [0xcb] = ">d", [0xcc] = ">I1", [0xcd] = ">I2", [0xce] = ">I4",
  [0xd0] = ">i1", [0xd1] = ">i2", [0xd2] = ">i4", [0xd3] = ">i8",
}
local COUNTS = { [0xdc] = ">I2", [0xdd] = ">I4", [0xde] = ">I2", [0xdf] = ">I4" }
local EXTENSIONS = { [0xc7] = ">I1", [0xc8] = ">I2", [0xc9] = ">I4" }
-- Maps the tag of a string of under 32 bytes to its length, and any other tag to false.
local SHORT_STRINGS = {}
for tag = 0, 255 do SHORT_STRINGS[tag] = tag >> 5 == 5 and tag - 0xa0 end
-- Maps each tag that is a whole value, other than nil, to that value.
local ONE_BYTE = { [0xc2] = false, [0xc3] = true }
for number = -32, 127 do ONE_BYTE[number & 0xff] = number end
local TOO_WIDE = "an integer beyond 64 bits does not fit in Lua: pass it as text"
local SAME_KEY = "two keys of a map are the same in Lua, where bytes are text "
  .. "and a lone surrogate is U+FFFD"
local read

-- Also returns the tag that follows the map.
local function read_map(data, at, count)
  local tag = byte(data, at)
  -- A constructor makes room for its fields, even nil ones, which saves growing a table of fields.
  local map = (count < 3 or not SHORT_STRINGS[tag]) and {}
    or count < 5 and { a = nil, b = nil, c = nil }
    or { a = nil, b = nil, c = nil, d = nil, e = nil }
  -- Short strings are distinct, as they were on the host, so only another key can cause a clash.
  local nulls, may_clash
  -- Short strings and small integers are faster to read here than with a call.
  for _ = 1, count do
    local length, key = SHORT_STRINGS[tag], nil
    if length then
      key = sub(data, at + 1, at + length)
      at = at + length + 1
    else
      key, at = read(data, at, tag)
      if key == nil then key = null end
      may_clash = true
    end
    if may_clash and (map[key] ~= nil or nulls and nulls[key]) then error(SAME_KEY, 0) end
    local first, second, third, fourth = byte(data, at, at + 3)
    local item = ONE_BYTE[first]
    if item ~= nil then
      map[key] = item
      at = at + 1
      tag = second
    elseif SHORT_STRINGS[first] then
      map[key] = sub(data, at + 1, at + first - 0xa0)
      at = at + first - 0x9f
      tag = byte(data, at)
    elseif first == 0xcd then map[key], at, tag = second << 8 | third, at + 3, fourth
    elseif first == 0xcc then map[key], at, tag = second, at + 2, third
    else
      map[key], at = read(data, at, first)
      tag = byte(data, at)
      if first == 0xc0 then
        nulls = nulls or {}
        nulls[key] = true
      end
    end
  end
  maps[map] = nulls or true
  return map, at, tag
end

local function read_list(data, at, count)
  local list, tag, item = {}, byte(data, at), nil
  for i = 1, count do
    if tag >> 4 == 8 then item, at, tag = read_map(data, at + 1, tag - 0x80)
    else
      item, at = read(data, at, tag)
      if item == nil then item = null end
      tag = byte(data, at)
    end
    list[i] = item
  end
  return list, at
end

local function read_extension(data, at, tag)
  local start, length = at, 1 << (tag - 0xd4)
  if EXTENSIONS[tag] then length, start = unpack(EXTENSIONS[tag], data, at) end
  if byte(data, start) == bounds.BIG_INTEGER then error(TOO_WIDE, 0) end
  local text = sub(data, start + 1, start + length)
  if not utf8_len(text) then text = host.ask("replace_surrogates", text) end
  return text, start + length + 1
end

-- Returns the value that starts with `tag` at `at`, and where the next one starts.
function read(data, at, tag)
  at = at + 1
  local value = ONE_BYTE[tag]
  if value ~= nil then return value, at
  elseif tag < 0x90 then return read_map(data, at, tag - 0x80)
  elseif tag < 0xa0 then return read_list(data, at, tag - 0x90)
  elseif tag < 0xc0 then return sub(data, at, at + tag - 0xa1), at + tag - 0xa0
  elseif FORMATS[tag] then return unpack(FORMATS[tag], data, at)
  elseif tag == 0xc0 then return nil, at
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
  return (read(data, 1, byte(data, 1)))
end

return values
