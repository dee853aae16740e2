-- Encodes variables, in the form that snapshot.lua describes.
local host, maps, originals, traversal, modules, keys, shape_finder, compile_loop = ...

local dump, gsub, pack, rep, sub = host.dump, string.gsub, string.pack, string.rep, string.sub
local concat, unpack = table.concat, table.unpack
local getupvalue, metatable_of, upvalueid = debug.getupvalue, debug.getmetatable, debug.upvalueid
local math_type, min = math.type, math.min
local error, next, pcall, rawget, rawlen, type = error, next, pcall, rawget, rawlen, type
local parent_of, key_of = originals.parent_of, originals.key_of

local CANNOT_SAVE, NO_ROOM = {}, {}
local END <const>, ITEMS <const>, PAIRS <const> = 0, -1, -2
local METATABLE <const>, NULLS <const>, ORDER <const>, FINALIZER <const> = -3, -4, -5, -6
-- Lua keeps one copy of each string up to this length. A longer one is written only once.
local SHORT <const> = 40
local CHUNK <const> = 65536
local GROUP <const>, CACHED_LAYOUTS <const>, CACHED_KEYS <const> = 64, 4000, 12000
-- Values are packed so many at a time, because a call for each would take most of a save's time.
local BATCH <const> = 8000
-- After so many tables in a row with one shape and the same kinds, a loop is compiled for the rest.
local STREAK <const>, MOST_LETTERS <const> = 32, 255
local INDEXES = {}
for index = 1, GROUP do INDEXES[index] = index end

-- A layout has the `letters` of a group of values, their `kinds`, and the `format` that packs the
-- group. Its field for a letter is the layout with one more value, which is made when it is needed.
local FORMATS = { i = "j", f = "n", s = "s1", r = "i4", c = "i4", p = "i4", t = "", T = "", F = "" }
local Layout, empty_layout, layouts = {}, nil, 0

local function forget_layouts()
  empty_layout, layouts = setmetatable({ letters = "", kinds = "", format = "i4s1" }, Layout), 0
end

function Layout.__index(layout, letter)
  if layouts == CACHED_LAYOUTS then forget_layouts() end
  layouts = layouts + 1
  local letters, format = layout.letters .. letter, layout.format .. FORMATS[letter]
  local kinds = gsub(letters, "[TF]", "b")
  layout[letter] = setmetatable({ letters = letters, kinds = kinds, format = format }, Layout)
  return layout[letter]
end

forget_layouts()

local function pack_key(key)
  local kind = math_type(key)
  if kind then return pack(kind == "integer" and "<c1j" or "<c1n", sub(kind, 1, 1), key) end
  if type(key) == "string" then return pack("<c1s4", "l", key) end
  return key == true and "T" or key == false and "F" or "m"
end

local function fits_a_shape(key, position)
  local is_short = math_type(key) == "integer" or type(key) == "string" and #key <= SHORT
  return is_short and position <= GROUP
end

-- Returns a table's `keys` in order, and `packed`. The order makes the bytes the same in a guest
-- that has restored the table. Returns false for a table with holes, whose length must be written.
local function new_key_set(t)
  local ordered, packed = keys.sorted(t), {}
  for i, key in ipairs(ordered) do
    if type(key) == "number" and key ~= i then return false end
    packed[i] = pack_key(key)
  end
  return { keys = ordered, packed = concat(packed), shapes = {} }
end

-- Returns the function that encodes the variables of one save, one after another, and the set of
-- the objects that it has met. `emit(is_header, chunk)` takes a chunk, and says whether it fits.
return function(changed, emit, is_quick)
  -- `places` maps each object to its variable's number, in the upper 32 bits, plus its own number.
  -- `owners` has the id for each number whose variable was saved.
  local places, owners, boxes, unsavable = {}, {}, {}, {}
  local variable, has_collected = 0, false
  -- The rest is the state of one variable. `queue` has a table for each of its objects.
  local room, batch, base, queue, queued, has_imports
  local header, header_size, defined, definitions, shapes, key_set_of
  local formats, format_count, arguments, argument_count = { [0] = "<" }, 0, {}, 0
  local buffer = {}

  local function spend(size)
    room = room - size
    if room < 0 then error(NO_ROOM) end
  end

  local function send(is_header, chunk)
    if emit(is_header, chunk) then return end
    -- Python may have lacked only the memory that the garbage of the earlier chunks takes.
    if is_quick or host.has_finalizers then error(NO_ROOM) end
    collectgarbage()
    if not emit(is_header, chunk) then error(NO_ROOM) end
  end

  local function take_header()
    local chunk = concat(header)
    header, header_size = {}, 0
    return chunk
  end

  local function take_body()
    local chunk = pack(concat(formats, "", 0, format_count), unpack(arguments, 1, argument_count))
    format_count, argument_count = 0, 0
    spend(#chunk)
    return chunk
  end

  -- Adds a definition to the header, and returns its number.
  local function define(letter, number, text)
    local definition = pack("<c1js4", letter, number, text)
    spend(#definition)
    header[#header + 1], header_size = definition, header_size + #definition
    if header_size >= CHUNK then send(true, take_header()) end
    definitions = definitions + 1
    return definitions
  end

  local function define_long_string(text)
    spend(#text)
    local number = define("L", (#text + CHUNK - 1) // CHUNK, "")
    if header_size > 0 then send(true, take_header()) end
    for start = 1, #text, CHUNK do send(true, sub(text, start, start + CHUNK - 1)) end
    places[text] = base - number
    return number
  end

  local function define_original(object)
    local path, each = {}, object
    while not defined[each] do path[#path + 1], each = each, parent_of[each] end
    for i = #path, 1, -1 do
      each = path[i]
      defined[each] = define("o", defined[parent_of[each]], pack_key(key_of[each]) .. type(each))
    end
    return defined[object]
  end

  -- What a weak table alone holds has been deleted, so it is collected before the table is read.
  local function collect_once()
    if has_collected or host.has_finalizers then return end
    if is_quick then error(NO_ROOM) end
    has_collected = true
    collectgarbage()
  end

  local function enqueue(object, contents)
    queued = queued + 1
    places[object], queue[queued] = base + queued, contents
  end

  local function upvalues_of(fn, source)
    local list = { module = modules.by_value[source] }
    for index = 1, 255 do
      local name, value = getupvalue(fn, index)
      if not name then break end
      local id = upvalueid(fn, index)
      -- A path to the setup's _ENV would lead through some function that a newer setup may lack.
      if changed[id] or parent_of[id] and name ~= "_ENV" then list[index] = id
      else
        boxes[id] = boxes[id] or { value }
        list[index] = boxes[id]
      end
    end
    return list
  end

  -- Returns the letter of an object or a long string, and the number that follows it, if any.
  local function refer_to(value)
    local place = places[value]
    local owner = place and (place + (1 << 31)) >> 32
    if owner == variable then return "r", place - base end
    if owners[owner] then
      -- The owner's number for it stays out of the body, which then need not change with the owner.
      defined[place] = defined[place] or define("v", place - (owner << 32), owners[owner])
      has_imports = true
      return "r", -defined[place]
    end
    if unsavable[value] then error(CANNOT_SAVE) end
    local kind = type(value)
    if kind == "string" then
      if #value >= CHUNK then return "r", -define_long_string(value) end
      defined[value] = defined[value] or define("l", 0, value)
      return "r", -defined[value]
    elseif changed[value] then
      local metatable = kind == "table" and metatable_of(value)
      if metatable and rawget(metatable, "__mode") then collect_once() end
      enqueue(value, originals.patch_for(value, changed) or error(CANNOT_SAVE))
      return "p", -define_original(value)
    elseif parent_of[value] then return "r", -(defined[value] or define_original(value))
    elseif kind == "table" then
      enqueue(value, value)
      return "t"
    elseif kind ~= "function" then error(CANNOT_SAVE) end
    local can_dump, source = originals.can_dump(value)
    if not can_dump then error(CANNOT_SAVE) end
    enqueue(value, upvalues_of(value, source))
    return "c", select(2, refer_to(dump(value)))
  end

  -- Ends a group whose values are in `arguments`, up to `at`.
  local function end_group(code, letters, format, at)
    format_count = format_count + 1
    arguments[argument_count + 1], arguments[argument_count + 2] = code, letters
    formats[format_count], argument_count = format, at
    if at > batch then send(false, take_body()) end
  end

  -- Writes the values that `t` has for some keys, and returns their layout.
  local function put_group(code, t, keys, count)
    local arguments, layout, at = arguments, empty_layout, argument_count + 2
    for i = 1, count do
      local value = t[keys[i]]
      local kind = type(value)
      if kind == "number" then
        at = at + 1
        arguments[at], layout = value, math_type(value) == "integer" and layout.i or layout.f
      elseif kind == "string" and #value <= SHORT then
        at = at + 1
        arguments[at], layout = value, layout.s
      elseif kind == "table" and not (places[value] or parent_of[value]) then
        local number = queued + 1
        places[value], queue[number], queued, layout = base + number, value, number, layout.t
      elseif kind == "boolean" then layout = value and layout.T or layout.F
      else
        local letter, number = refer_to(value)
        layout = layout[letter]
        if number then at, arguments[at + 1] = at + 1, number end
      end
    end
    end_group(code, layout.letters, layout.format, at)
    return layout
  end

  -- Writes the tables after `number` that are like it, many to a group. Returns where it ended.
  local function put_rows(number, shape, layout, map)
    local kinds, values_format = layout.kinds, sub(layout.format, #empty_layout.format + 1)
    shape.loops = shape.loops or { [""] = false }
    if shape.loops[kinds] == nil then
      shape.loops[kinds] = compile_loop(shape.keys, kinds, map, buffer, places)
    end
    local loop, rows, at = shape.loops[kinds], 0, nil
    local _, booleans = gsub(kinds, "b", "")
    while loop and number < queued do
      local last = min(queued, number + MOST_LETTERS // #kinds)
      rows, at, queued = loop(queue, number + 1, last, arguments, argument_count + 2, queued, base)
      if rows == 0 then break end
      local letters = booleans == 0 and rep(kinds, rows) or concat(buffer, "", 1, rows * booleans)
      end_group(shape.code, letters, empty_layout.format .. rep(values_format, rows), at)
      number = number + rows
    end
    return number
  end

  local function put_one(code, value)
    buffer[1] = value
    put_group(code, buffer, INDEXES, 1)
  end

  -- Writes a table that has no shape.
  local function put_entries(t, number)
    local length, buffer, code, count = rawlen(t), buffer, ITEMS, 0
    local items, others, indexes, highest = 0, 0, 0, 0
    if is_quick and length > room then error(NO_ROOM) end
    for key, value in next, t do
      if code == ITEMS and key == items + 1 then
        items, count = key, count + 1
        buffer[count] = value
      else
        if code == ITEMS then
          if count > 0 then put_group(ITEMS, buffer, INDEXES, count) end
          code, count = PAIRS, 0
        end
        if math_type(key) == "integer" and key > 0 then
          indexes, highest = indexes + 1, key > highest and key or highest
        end
        buffer[count + 1], buffer[count + 2], count, others = key, value, count + 2, others + 1
      end
      if count == GROUP then
        put_group(code, buffer, INDEXES, count)
        count = 0
        if queued > room then error(NO_ROOM) end
      end
    end
    if count > 0 then put_group(code, buffer, INDEXES, count) end
    if highest > items + indexes then define("h", number, pack("<jjj", length, items, others)) end
    put_group(END, buffer, INDEXES, 0)
  end

  -- A shape is a set of keys, with whether its tables are maps, and then with their null fields.
  local function shape_for(set, map)
    local nulls = map and map ~= true and key_set_of(map)
    if map and map ~= true and not nulls then return nil end
    local variant = nulls or map or false
    if not set.shapes[variant] then
      local kind = nulls and #nulls.keys + 1 or map and 1 or 0
      local text = (nulls and nulls.packed or "") .. set.packed
      shapes[kind .. text] = shapes[kind .. text]
        or { code = define("k", kind, text), keys = set.keys, size = #set.keys }
      set.shapes[variant] = shapes[kind .. text]
    end
    return set.shapes[variant]
  end

  local function put_objects()
    local queue, maps, next, metatable_of = queue, maps, next, metatable_of
    local orders, finalizer_numbers, number = traversal.orders, host.finalizer_numbers, 0
    local last_shape, last_kinds, streak = nil, nil, 0
    while number < queued do
      number = number + 1
      local t = queue[number]
      local metatable, map = metatable_of(t), maps[t]
      if orders[t] then put_one(ORDER, traversal.order_of(t)) end
      -- Lua remembers a length that it has found, and prefers it if the list later gets a hole.
      -- Taking it here, as a restore does, makes this guest and a new one agree on that.
      local _ = metatable and rawlen(t) or #t
      if metatable then
        put_one(METATABLE, metatable)
        if finalizer_numbers[t] then put_one(FINALIZER, finalizer_numbers[t]) end
      end
      local is_weak = metatable and rawget(metatable, "__mode")
      if is_weak then collect_once() end
      local set = not is_weak and key_set_of(t)
      local shape = set and (set.shapes[map or false] or shape_for(set, map))
      if shape then
        local layout = put_group(shape.code, t, shape.keys, shape.size)
        if shape ~= last_shape or layout.kinds ~= last_kinds then
          last_shape, last_kinds, streak = shape, layout.kinds, 0
        elseif streak < STREAK then streak = streak + 1
        elseif map == nil or map == true then
          number, streak = put_rows(number, shape, layout, map), 0
        end
      else
        if map then put_one(NULLS, map) end
        put_entries(t, number)
      end
    end
  end

  local function put_variable(value)
    put_one(ITEMS, value)
    put_objects()
    if header_size > 0 then send(true, take_header()) end
    if argument_count > 0 then send(false, take_body()) end
  end

  -- Returns `ok`, `cannot save` or `no room`, and whether the variable refers to another.
  local function write(id, value, given_room)
    variable = variable + 1
    room, batch, base = given_room, is_quick and given_room // 8 or BATCH, variable << 32
    queue, queued, has_imports, format_count, argument_count = {}, 0, false, 0, 0
    header, header_size, defined, definitions = {}, 0, { [originals.ROOT] = 0 }, 0
    shapes, key_set_of = {}, shape_finder(CACHED_KEYS, fits_a_shape, new_key_set)
    local ok, problem = pcall(put_variable, value)
    -- If memory has run out, the other variables need what these places take.
    for number = 1, ok and 0 or #queue do places[queue[number]] = nil end
    queue, defined, shapes, key_set_of = nil, nil, nil, nil
    if ok then
      owners[variable] = id
      return "ok", has_imports
    end
    if problem ~= CANNOT_SAVE then return "no room", false end
    -- Each other variable that is this value then fails at once.
    unsavable[value] = true
    return "cannot save", false
  end

  return write, places
end
