-- Saves the variables by value, and restores them in a new guest.
--
-- Snapshots are stored and read by later versions, so all of this must stay readable.
--
-- A snapshot has entries, each of which is an id and one value. The id is one of:
--   a name            the value is that variable's
--   "\xfe"            the value maps names to numbers, booleans and short strings
--   "\xff" and a name the value is a list of { holder, key, value }, which are changes to the
--                     sandbox's own tables. One with no key sets the holder's metatable.
--
-- An entry's value is encoded as a header and a body, both in chunks. Numbers are little-endian.
--
-- The header is a sequence of definitions, numbered -1, -2 and so on. Each is a letter, a number
-- and a text, packed as "c1js4":
--   l  a string, which is the text
--   L  a string, which is so many whole chunks after this one
--   v  what has that number in the earlier entry whose id is the text
--   o  an object that every guest has (see originals.lua). The number is that of its parent's
--      definition, negated, or 0 if it has a name. The text is its key and then its type.
--   k  a shape. The number is 0, or for a map 1 more than the number of its null fields. The text
--      is the keys of those fields, and then the other keys.
--   h  says that the object with that number has holes. The text is its length, and how many items
--      and pairs it has, packed as "jjj".
-- A key is i and "j", f and "n", l and "s4", T for true, F for false, or m for the metatable.
--
-- The body is a sequence of groups. Each is a code and a letter for each of its values, packed as
-- "i4s1", and then what those letters need:
--   i  an integer, "j"     f  a float, "n"     s  a string, "s1"     T  true     F  false
--   r  the object or the definition with a number, "i4"
--   t  a new table
--   c  a new function, with the number of its bytecode's definition, "i4"
--   p  an object that every guest has and that is to be patched, with its definition's number, "i4"
-- The objects of t, c and p are numbered 1, 2 and so on. The first group has the entry's value. The
-- rest fill one table for each object, in the order of their numbers. Their codes are:
--   above 0  all the values, for the keys of the shape with that number, negated. It ends the
--            table. If there are more values than keys, they fill the next tables in the same way.
--   0   ends the table    -1  further items of its list    -2  keys and values, in turn
--   -3  its metatable     -4  true for a map, or the set of a map's null fields
--   -5  the list of its keys, in the order of `pairs`
--   -6  its place among the tables that have a finalizer
-- A function's table lists its upvalues, each as { value } or as an upvalue that every guest has.
-- An upvalue's patch is { value }. A function's has its upvalues that lead to a change. A table's
-- has the fields to `set`, the set of those `removed`, and perhaps an `order`, a `metatable` or
-- false, and a `length`, which says that `set` has the whole of its list. Keys that are objects are
-- always replaced. A field `module` or `version` only ties a value to the source of a module.
local globals, host, scope, originals, modules, files, new_writer, new_reader = ...

local find, gsub, sub, set_metatable = string.find, string.gsub, string.sub, debug.setmetatable
local collectgarbage, next, rawequal, rawset, type = collectgarbage, next, rawequal, rawset, type

local SCALARS, FIELDS = "\xfe", "\xff"
local LONGEST_SCALAR = 40
-- Beyond these, a save is too slow for a reply to wait for it.
local QUICK_COMPARISONS, QUICK_ENTRIES = 500, 32
-- More garbage than this is collected at once, so as not to count against the next snippet.
local MUCH_GARBAGE_KB = 8192
local snapshot = {}
local entries, write, places, reader, memory_before

-- Returns the name by which a field of one of the sandbox's own tables is reported.
local function label(holder, key)
  local name = gsub(originals.key_of[holder], "^host ", "")
  if rawequal(key, originals.METATABLE) then return "getmetatable(" .. name .. ")" end
  if not scope.is_name(key) then return name .. "[...]" end
  if rawequal(holder, globals) or rawequal(holder, modules.loaded) then return key end
  return name .. "." .. key
end

local function add_entry(holder, key, value)
  if value ~= nil and rawequal(holder, globals) and scope.is_name(key) then
    local kind = type(value)
    if kind == "number" or kind == "boolean" or kind == "string" and #value <= LONGEST_SCALAR then
      entries[SCALARS] = entries[SCALARS] or {}
      entries[SCALARS][key] = value
    else entries[key] = value end
    return
  end
  local id, field = FIELDS .. label(holder, key), { holder = holder, value = value }
  if not rawequal(key, originals.METATABLE) then field.key = key end
  if rawequal(holder, modules.loaded) then field.version = modules.by_value["=module " .. key] end
  entries[id] = entries[id] or {}
  entries[id][#entries[id] + 1] = field
end

-- Returns the ids of the entries and the names of the scalars, or nil if that cannot be quick.
function snapshot.begin_save(emit, is_quick)
  if is_quick and originals.size > QUICK_COMPARISONS then return nil, nil end
  entries, memory_before = {}, memory_before or collectgarbage("count")
  local changed = originals.changed()
  originals.each_changed_field(changed, add_entry)
  local ids, count = scope.joined(entries)
  if is_quick and count > QUICK_ENTRIES then return nil, nil end
  if count > 0 then write, places = new_writer(changed, emit, is_quick) end
  return ids, (scope.joined(entries[SCALARS] or {}))
end

function snapshot.write(id, room) return write(id, entries[id], room) end

-- Returns whether a snippet has seeded the random generator, and the names of the state that no
-- entry holds: a finalizer that has yet to run, and a changed default input or output.
function snapshot.finish_save()
  local missed = files and files.redirected() or {}
  for _, object in next, host.finalizable do
    if not (places and places[object] or originals.parent_of[object]) then missed.__gc = true end
  end
  return host.has_own_seed, (scope.joined(missed))
end

-- Ends a save or a restore.
function snapshot.release()
  local has_grown = memory_before and collectgarbage("count") > memory_before + MUCH_GARBAGE_KB
  entries, write, places, reader, memory_before = nil, nil, nil, nil, nil
  host.is_restoring = false
  if has_grown and not host.has_finalizers then collectgarbage() end
end

function snapshot.begin_restore(next_chunk, data_only)
  reader, memory_before = new_reader(next_chunk, data_only), collectgarbage("count")
  host.is_restoring = true
end

function snapshot.read(id, header_chunks) return reader.read(id, header_chunks) end

local function set_field(field)
  if field.key == nil then return set_metatable(field.holder, field.value) end
  rawset(field.holder, field.key, field.value)
  if field.version then modules.keep_by_value(field.key) end
end

-- Sets the variables, and returns the ids of the entries that are exact. If there is `only`, it has
-- the names to set, with a zero byte on both sides of each.
function snapshot.finish_restore(has_own_seed, only)
  local exact = reader.finish()
  host.has_own_seed = has_own_seed and not only
  local function set_variable(name, value)
    if not only or find(only, "\0" .. name .. "\0", 1, true) then rawset(globals, name, value) end
  end
  for id, value in next, exact do
    if id == SCALARS then
      for name, scalar in next, value do set_variable(name, scalar) end
    elseif sub(id, 1, 1) == FIELDS then
      for _, field in next, value do set_field(field) end
    else set_variable(id, value) end
  end
  return (scope.joined(exact))
end

return snapshot
