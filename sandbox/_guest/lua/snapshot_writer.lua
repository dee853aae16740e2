-- Encodes one variable, in the form that snapshot.lua describes.
local values, alias_of = ...

local pack, concat, unpack = string.pack, table.concat, table.unpack
local math_type, metatable_of = math.type, debug.getmetatable
local error, next, type = error, next, type
local null, maps, names, kinds = values.null, values.maps, values.names, values.kinds

local NOT_DATA, NO_ROOM, NO_KEYS = {}, {}, {}
-- The place of json.null, which is a table too.
local NULL <const> = 0
local MAX_DEPTH <const> = 1000
local MOST_FIELDS <const>, MOST_SHAPES <const> = 32, 2000
-- Values are packed so many at a time, because a call for each would take most of a save's time.
local BATCH <const> = 500
local RECORD, NEXT_RECORD = string.byte("=#", 1, 2)
local LETTERS = { integer = "i", float = "f", string = "s", other = "?" }
local FORMATS = { integer = "j", float = "n", string = "s4", other = "" }

-- Shapes form a tree, in which `shape[kind][key]` is the shape that has one more field. The key of
-- a root is its letter. A shape gets a `number` when its definition has been written.
local function new_shape(parent, key, kind)
  return {
    integer = {}, float = {}, string = {}, other = {},
    parent = parent, key = key, kind = kind,
    length = parent and parent.length + 1 or 0,
    format = parent and parent.format .. FORMATS[kind] or "I4",
  }
end

-- Returns a variable's encoding, the set of the variables that it refers to, and whether it has a
-- named value. `places` maps each table that has been met to its variable's number, in the upper 32
-- bits, and its own. `owners` has the name for each number whose variable was saved.
local function write(name, value, room, number, places, owners)
  local chunks, size, text_size = {}, 0, 0
  local formats, format_count, arguments, count = { [0] = "<" }, 0, {}, 0
  -- The roots are found by a table's entry in `maps`, so a map that has null fields has none.
  local roots = { [false] = new_shape(nil, "t"), [true] = new_shape(nil, "m") }
  local shapes_made, shapes_defined = 0, 0
  local place, refers_to, has_names = number << 32, {}, false
  local put

  local function flush()
    if text_size > room then error(NO_ROOM) end
    local chunk = pack(concat(formats, "", 0, format_count), unpack(arguments, 1, count))
    chunks[#chunks + 1], size, format_count, count = chunk, size + #chunk, 0, 0
    if size > room then error(NO_ROOM) end
  end

  local function add(letter, format, payload)
    format_count, count = format_count + 1, count + 2
    formats[format_count], arguments[count - 1], arguments[count] =
      format or "c1c0", letter, payload or ""
    if count > BATCH then flush() end
  end

  local function add_text(letter, text)
    text_size = text_size + #text
    add(letter, "c1s4", text)
  end

  local function extend(shape, key, kind)
    local is_scalar = type(key) == "string" or type(key) == "number"
    if not is_scalar or shape.length == MOST_FIELDS or shapes_made == MOST_SHAPES then return end
    shape[kind][key], shapes_made = new_shape(shape, key, kind), shapes_made + 1
    return shape[kind][key]
  end

  local function put_shape(shape)
    if not shape.parent then return add(shape.key) end
    put_shape(shape.parent)
    put(shape.key)
    add(LETTERS[shape.kind])
  end

  -- Writes a small table as its shape and its values, or returns false if it can have no shape.
  -- This takes most of the time of a large save, so it fills in `arguments` by itself.
  local function put_record(t, root, depth, letter)
    local arguments, n, text, shape, others = arguments, count + 1, text_size, root, nil
    for key, item in next, t do
      local kind = math_type(item)
      n = n + 1
      arguments[n] = item
      if not kind then
        kind = type(item)
        if kind == "string" then text = text + #item
        else
          n, kind, others = n - 1, "other", others or {}
          others[#others + 1] = item
        end
      end
      shape = shape[kind][key] or extend(shape, key, kind)
      if not shape then return false end
    end
    local shape_number = shape.number
    if not shape_number then
      shape.number, shapes_defined = shapes_defined + 1, shapes_defined + 1
      add("d")
      put_shape(shape)
      add(".")
      return put_record(t, root, depth, letter)
    end
    local last_format, own_place = format_count + 1, place + 1
    arguments[count + 1] = shape_number << 8 | letter
    formats[last_format] = shape.format
    places[t] = own_place
    count, format_count, text_size, place = n, last_format, text, own_place
    if n > BATCH then flush() end
    if others then
      if depth > MAX_DEPTH then error(NOT_DATA) end
      for i = 1, #others do put(others[i], depth) end
    end
    return true
  end

  local function put_table(t, depth)
    local metatable, map = metatable_of(t), maps[t]
    if depth > MAX_DEPTH or metatable and not kinds[metatable] then error(NOT_DATA) end
    local root = depth > 1 and not metatable and roots[map or false]
    if root and put_record(t, root, depth, RECORD) then return end
    place = place + 1
    places[t] = place
    if metatable then add_text("k", kinds[metatable].name) else add(map and "m" or "t") end
    for key in next, map ~= true and map or NO_KEYS do
      put(key, depth)
      add(".")
    end
    local index, places, maps, alias_of = 1, places, maps, alias_of
    for key, item in next, t do
      if key ~= index then
        put(key, depth)
        put(item, depth)
      else
        index = index + 1
        -- This is a short cut for a list of records, which is the usual form of large data.
        root = type(item) == "table" and not (places[item] or alias_of[item] or metatable_of(item))
          and roots[maps[item] or false]
        if not (root and put_record(item, root, depth + 1, NEXT_RECORD)) then
          add("+")
          put(item, depth)
        end
      end
    end
    add(".")
  end

  -- `depth` is that of the table that holds the value.
  function put(v, depth)
    local kind = type(v)
    if kind == "string" then return add_text("s", v)
    elseif kind == "number" then
      if math_type(v) == "integer" then return add("i", "c1j", v) end
      return add("f", "c1n", v)
    elseif kind == "boolean" then return add(v and "T" or "F")
    elseif names[v] or alias_of[v] then
      has_names = true
      return add_text("n", names[v] or alias_of[v])
    elseif kind ~= "table" then error(NOT_DATA) end
    local found = places[v]
    if not found then return put_table(v, depth + 1)
    elseif found == NULL then return add("0")
    elseif found >> 32 == number then return add("r", "c1j", found & 0xffffffff) end
    local owner = owners[found >> 32]
    if not owner then return put_table(v, depth + 1) end
    refers_to[owner] = true
    add_text("R", owner)
    add("", "c0j", found & 0xffffffff)
  end

  places[null] = NULL
  add("v")
  put(name)
  put(value, 0)
  flush()
  return concat(chunks), refers_to, has_names
end

return write, NOT_DATA
