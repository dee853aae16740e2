-- Decodes variables, from the form that snapshot.lua describes.
--
-- Nothing that a snippet can see is changed until all are decoded. Only then is it known which of
-- them hold something that this guest lacks.
local host, maps, originals, traversal, modules = ...

local rep, sub, unpack, spread = string.rep, string.sub, string.unpack, table.unpack
local set_metatable, setupvalue, upvaluejoin =
  debug.setmetatable, debug.setupvalue, debug.upvaluejoin
local sort = table.sort
local load, next, pcall, rawequal, rawlen, type = load, next, pcall, rawequal, rawlen, type

local END <const>, ITEMS <const>, PAIRS <const> = 0, -1, -2
local FIELDS = { [-3] = "metatables", [-4] = "nulls", [-5] = "orders", [-6] = "finalizers" }
local FORMATS = { i = "<j", f = "<n", s = "<s1", l = "<s4", r = "<i4", c = "<i4", p = "<i4" }
local CONSTANTS = { T = true, F = false, m = originals.METATABLE }

local function unpack_key(text, at)
  local letter = sub(text, at, at)
  if FORMATS[letter] then return unpack(FORMATS[letter], text, at + 1) end
  return CONSTANTS[letter], at + 1
end

local function unpack_shape(kind, text)
  local keys, map, at, key = {}, kind > 1 and {} or kind == 1 or nil, 1, nil
  for _ = 2, kind do
    key, at = unpack_key(text, at)
    map[key] = true
  end
  while at <= #text do keys[#keys + 1], at = unpack_key(text, at) end
  return { keys = keys, map = map }
end

local function find_original(parent, text)
  local key, at = unpack_key(text, 1)
  local found = originals.child(parent, key)
  if rawequal(parent, modules.require) then
    if not modules.has(key) then return nil end
    local ok, value = pcall(modules.require, key)
    found = ok and value
  end
  return type(found) == sub(text, at) and found or nil
end

-- Lua gives the size of a table's array as its length, if the last item is there and the next is
-- not. Only a constructor can set that size, and make room for the other keys so that it stays.
local function table_with_holes(length, items, others)
  local size = (length <= 1 << 20 or length <= 4 * (items + others)) and length or 0
  local fields = others + (items > size and items - size or 0)
  return load("return {" .. rep("nil,", size) .. rep("_=nil,", fields) .. "}", "=sandbox", "t")()
end

-- `next_chunk(count)` returns the next chunks of the variable that is being read, joined.
return function(next_chunk, data_only)
  -- Each variable that has been read has its `objects`, by their numbers, and its `tables`, which
  -- are what its body filled. `contents` maps a function or a patched object to its table.
  local variables, missing = {}, {}
  local reader = {}

  local function placeholder()
    local object = {}
    missing[object] = true
    return object
  end

  local function read_header(objects, holes, chunks)
    local count = 0
    while chunks > 0 do
      local data, at = next_chunk(1), 1
      chunks = chunks - 1
      while at <= #data do
        local letter, number, text, value
        letter, number, text, at = unpack("<c1js4", data, at)
        if letter == "l" then value = text
        elseif letter == "L" then value, chunks = next_chunk(number), chunks - number
        elseif letter == "k" then value = unpack_shape(number, text)
        elseif letter == "v" then value = variables[text] and variables[text].objects[number]
        elseif letter == "o" then value = find_original(objects[-number], text)
        else value, holes[number] = true, { unpack("<jjj", text) } end
        count = count + 1
        objects[-count] = value or placeholder()
      end
    end
  end

  local function read_variable(header_chunks)
    local objects, tables, contents, holes = { [0] = originals.ROOT }, {}, {}, {}
    local variable = {
      objects = objects, tables = tables, contents = contents,
      metatables = {}, nulls = {}, orders = {}, finalizers = {},
    }
    read_header(objects, holes, header_chunks)
    local data, at, count, values = "", 1, 0, {}

    local function add_object(object)
      count = count + 1
      local t = holes[count] and table_with_holes(spread(holes[count])) or {}
      objects[count], tables[count] = object or t, t
      if object then contents[object] = t end
      return object or t
    end

    local function load_function(code)
      if data_only or type(code) ~= "string" then return placeholder() end
      return load(code, "=sandbox", "b") or placeholder()
    end

    -- Reads a group into `values`, and returns its code and its size.
    local function read_group()
      if at > #data then data, at = next_chunk(1), 1 end
      local code, letters
      code, letters, at = unpack("<i4s1", data, at)
      for i = 1, #letters do
        local letter = sub(letters, i, i)
        local format, value = FORMATS[letter], letter == "T"
        if format then value, at = unpack(format, data, at) end
        if letter == "t" then value = add_object()
        elseif letter == "r" then value = objects[value]
        elseif letter == "p" then value = add_object(objects[value])
        elseif letter == "c" then value = add_object(load_function(objects[value])) end
        values[i] = value
      end
      return code, #letters
    end

    -- Fills the table with this number, and perhaps the next ones. Returns the last one's number.
    local function fill(number)
      local t, items = tables[number], 0
      repeat
        local code, size = read_group()
        if code > END then
          local shape, first = objects[-code], 0
          repeat
            t = tables[number]
            for i, key in next, shape.keys do t[key] = values[first + i] end
            maps[t], first, number = shape.map, first + #shape.keys, number + 1
          until first == size
          return number - 1
        elseif code == ITEMS then
          for i = 1, size do t[items + i] = values[i] end
          items = items + size
        elseif code == PAIRS then
          for i = 1, size, 2 do t[values[i]] = values[i + 1] end
        elseif code ~= END then variable[FIELDS[code]][t] = values[1] end
      until code == END
      return number
    end

    read_group()
    variable.value = values[1]
    local filled = 0
    while filled < count do filled = fill(filled + 1) end
    for number, t in next, tables do
      -- Taking the length also has Lua remember it, as it did in the guest that saved the table.
      local length = rawlen(t)
      if holes[number] and length ~= holes[number][1] then missing[t] = true end
    end
    return variable
  end

  -- Returns whether there was memory for it.
  function reader.read(id, header_chunks)
    local ok, variable = pcall(read_variable, header_chunks)
    variables[id] = ok and variable or nil
    return ok
  end

  -- Adds to `missing` all that holds something in it.
  local function spread_losses()
    if next(missing) == nil then return end
    local holders, pending = {}, {}
    local function link(holder, held)
      if type(held) == "table" or type(held) == "function" or type(held) == "userdata" then
        local list = holders[held]
        if list then list[#list + 1] = holder else holders[held] = { holder } end
      end
    end
    for _, variable in next, variables do
      for _, t in next, variable.tables do
        for key, value in next, t do
          link(t, key)
          link(t, value)
        end
      end
      for object, t in next, variable.contents do link(object, t) end
      for t, metatable in next, variable.metatables do link(t, metatable) end
    end
    for object in next, missing do pending[#pending + 1] = object end
    for _, object in ipairs(pending) do
      for _, holder in next, holders[object] or {} do
        if not missing[holder] then missing[holder], pending[#pending + 1] = true, holder end
      end
    end
  end

  -- Maps the box of each upvalue that has been set to a function that has it, and its index there.
  local joined = {}

  local function set_upvalues(fn, boxes)
    for index, box in ipairs(boxes) do
      local first = originals.upvalues[box] or joined[box]
      if first then upvaluejoin(fn, index, first[1], first[2])
      else
        setupvalue(fn, index, box[1])
        joined[box] = { fn, index }
      end
    end
  end

  -- Lua looks for `__gc` only when a metatable is set, and finalizes in the reverse of that order.
  local function set_metatables()
    local finalizable = {}
    for _, variable in next, variables do
      for t, metatable in next, variable.metatables do
        local finalizer = metatable and rawget(metatable, "__gc")
        if finalizer then rawset(metatable, "__gc", nil) end
        if not missing[t] then set_metatable(t, metatable or nil) end
        if finalizer then rawset(metatable, "__gc", finalizer) end
        local number = variable.finalizers[t] or finalizer and originals.parent_of[t] and 0
        if number and not missing[t] then
          finalizable[#finalizable + 1] = { t, metatable, number }
        end
      end
    end
    -- A collection could call a finalizer, which would run with no deadline.
    if finalizable[1] then collectgarbage("stop") end
    sort(finalizable, function(first, second) return first[3] < second[3] end)
    for _, each in ipairs(finalizable) do
      set_metatable(each[1], each[2])
      host.note_finalizer(each[1], each[3])
    end
  end

  -- Completes the objects. Returns the variables that are exact, by their ids.
  function reader.finish()
    spread_losses()
    local is_exact = true
    for _, variable in next, variables do
      for object, t in next, variable.contents do
        if missing[object] then -- it is left as it is
        elseif not originals.parent_of[object] then set_upvalues(object, t)
        elseif not originals.apply(object, t) then missing[object], is_exact = true, false
        elseif type(object) == "table" then variable.metatables[object] = t.metatable end
      end
      for t, nulls in next, variable.nulls do maps[t] = nulls end
      for t, order in next, variable.orders do traversal.set_order(t, order) end
    end
    if not is_exact then spread_losses() end
    set_metatables()
    local exact = {}
    for id, variable in next, variables do
      if not missing[variable.value] then exact[id] = variable.value end
    end
    return exact
  end

  return reader
end
