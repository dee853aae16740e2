-- Knows the objects that every guest makes for itself, and finds what snippets changed in them.
--
-- The sandbox's own objects have names. One of the setup's or of a module's has a parent and a key,
-- which lead back to a name. A function's children are its upvalues, each of which stands here as
-- its `debug.upvalueid`, and an upvalue's child is its value.
local keys, traversal, resumed = ...

local getinfo, getupvalue, setupvalue, upvalueid =
  debug.getinfo, debug.getupvalue, debug.setupvalue, debug.upvalueid
local math_type, metatable_of, is_object = math.type, debug.getmetatable, keys.is_object
local next, rawequal, rawget, rawlen, rawset, type = next, rawequal, rawget, rawlen, rawset, type

-- The parent of the named objects. It is not a table, so that comparing with it calls no __eq.
local ROOT = true
-- METATABLE is the key of a table's metatable.
local METATABLE, NONE = {}, {}
local parent_of, key_of, other_parents = {}, {}, {}
-- Each object's children by their keys, as they were at first.
local copy_of = { [ROOT] = {} }
-- What is compared with its copy. `tables` has each table's number of keys, `upvalues` a function
-- and an index for each upvalue, and `opaque` the coroutine that holds an object's state, or true.
local tables, upvalues, opaque = {}, {}, {}
-- Maps each table that snippets share with the sandbox to the keys of the objects in its copy.
local shared = {}
-- The number of keys in the copy of each of those tables, if it has been counted.
local sizes = {}

local originals = {
  ROOT = ROOT, METATABLE = METATABLE, parent_of = parent_of, key_of = key_of, upvalues = upvalues,
  -- How many values `changed` has to compare.
  size = 0,
}

local function same(first, second)
  local kind = math_type(first)
  if not kind then return rawequal(first, second) end
  if kind ~= math_type(second) then return false end
  if first ~= second then return first ~= first and second ~= second end
  return first ~= 0 or 1 / first == 1 / second
end

originals.same = same

local function is_index(key) return math_type(key) == "integer" and key > 0 end

-- Returns whether a function is Lua code that is not the sandbox's own, and its chunk's name.
function originals.can_dump(fn)
  local info = getinfo(fn, "S")
  return info.what ~= "C" and info.source ~= "=sandbox", info.source
end

function originals.child(parent, key) return (copy_of[parent] or NONE)[key] end

function originals.is_unchanged(holder, key, value) return same(value, copy_of[holder][key]) end

-- The sandbox's own objects -----------------------------------------------------------------------

-- Snapshots hold these names, so they must not change. An object's first name is the one written.
function originals.add_name(name, object)
  copy_of[ROOT][name] = object
  if not parent_of[object] then parent_of[object], key_of[object] = ROOT, name end
end

function originals.remove_name(name) copy_of[ROOT][name] = nil end

-- Sets what a shared table has in a new guest.
function originals.set(holder, key, value)
  local copy, keys_by_value = copy_of[holder], shared[holder]
  if copy[key] ~= nil and is_object(copy[key]) then keys_by_value[copy[key]] = nil end
  copy[key] = value
  if value ~= nil and is_object(value) then keys_by_value[value] = key end
  sizes[holder] = nil
end

local function copy_shared(holder)
  copy_of[holder], shared[holder] = { [METATABLE] = metatable_of(holder) }, {}
  sizes[holder] = nil
  for key, value in next, holder do originals.set(holder, key, value) end
end

-- Names a table each of whose fields is saved by itself, as a variable is.
function originals.share(name, holder)
  originals.add_name(name, holder)
  copy_shared(holder)
end

-- The setup's and the modules' objects ------------------------------------------------------------

local function copy_table(t)
  local copy, size = { [METATABLE] = metatable_of(t) }, 0
  for key, value in next, t do
    -- No path leads through a key that is an object, so such an entry always counts as a change.
    if not is_object(key) then copy[key] = value end
    size = size + 1
  end
  tables[t], originals.size = size, originals.size + size
  return copy
end

local function copy_function(fn)
  local copy, can_dump = {}, originals.can_dump(fn)
  if not can_dump then opaque[fn] = true end
  for index = 1, getinfo(fn, "u").nups do
    local name, value = getupvalue(fn, index)
    if can_dump then
      copy[name] = upvalueid(fn, index)
      upvalues[copy[name]] = { fn, index }
    elseif type(value) == "thread" then opaque[fn], resumed[value] = value, false end
  end
  return copy
end

local function upvalue(id) return (select(2, getupvalue(upvalues[id][1], upvalues[id][2]))) end

local function copy_object(object)
  local kind = type(object)
  originals.size = originals.size + 1
  if kind == "table" then return copy_table(object)
  elseif kind == "function" then return copy_function(object)
  elseif upvalues[object] then return { upvalue(object) }
  elseif kind == "thread" then opaque[object], resumed[object] = object, false
  else opaque[object] = true end
  return NONE
end

-- Records all that some parents lead to. It goes breadth first, to keep the paths short.
local function record(queue, children_of)
  local at = 1
  while queue[at] do
    local parent, found = queue[at], nil
    for key, child in next, children_of[parent] or copy_of[parent] do
      if is_object(child) and parent_of[child] ~= ROOT
        and (not is_object(key) or rawequal(key, METATABLE)) then
        found = found or {}
        found[key] = child
      end
    end
    for _, key in next, found and keys.sorted(found) or NONE do
      local child = found[key]
      if parent_of[child] then
        other_parents[child] = other_parents[child] or {}
        other_parents[child][parent] = true
      else
        parent_of[child], key_of[child], queue[#queue + 1] = parent, key, child
        copy_of[child] = copy_object(child)
      end
    end
    at = at + 1
  end
end

-- Records objects that a new guest finds under these keys of a named parent.
function originals.record(parent, children) record({ parent }, { [parent] = children }) end

function originals.record_setup()
  local names, holders = {}, {}
  for holder in next, shared do
    copy_shared(holder)
    names[key_of[holder]] = holder
  end
  for i, name in next, (keys.sorted(names)) do holders[i] = names[name] end
  record(holders, NONE)
end

-- Changes -----------------------------------------------------------------------------------------

local function has_changed(t, size)
  local copy = copy_of[t]
  for key, value in next, t do
    if not same(value, copy[key]) then return true end
    size = size - 1
  end
  return size ~= 0 or not rawequal(metatable_of(t), copy[METATABLE])
end

-- Returns the set of the recorded objects that have changed, or that lead to one that has.
function originals.changed()
  local changed, pending = {}, {}
  local function add(object)
    if not changed[object] and parent_of[object] ~= ROOT then
      changed[object], pending[#pending + 1] = true, object
    end
  end
  for t, size in next, tables do
    if has_changed(t, size) then add(t) end
  end
  for id in next, upvalues do
    if not same(upvalue(id), copy_of[id][1]) then add(id) end
  end
  for object, thread in next, opaque do
    if thread == true or resumed[thread] then add(object) end
  end
  for _, object in ipairs(pending) do
    add(parent_of[object])
    for parent in next, other_parents[object] or NONE do add(parent) end
  end
  return changed
end

-- Calls `visit(holder, key, value)` for each field of a shared table that is not as in a new guest.
function originals.each_changed_field(changed, visit)
  local has_changes = next(changed) ~= nil
  for holder, keys_by_value in next, shared do
    local copy, size, kept = copy_of[holder], sizes[holder], 0
    for key, value in next, holder do
      -- This runs after every snippet, and the first test settles most fields without a call.
      if keys_by_value[value] == key and not (has_changes and changed[value]) then kept = kept + 1
      else
        local original = copy[key]
        if original ~= nil then kept = kept + 1 end
        if changed[value] or not same(value, original) then visit(holder, key, value) end
      end
    end
    if kept ~= size then
      size = 0
      for key in next, copy do
        if not rawequal(key, METATABLE) then
          size = size + 1
          if rawget(holder, key) == nil then visit(holder, key, nil) end
        end
      end
      sizes[holder] = size
    end
    local metatable, original = metatable_of(holder), copy[METATABLE]
    if (metatable or original) and (changed[metatable] or not rawequal(metatable, original)) then
      visit(holder, METATABLE, metatable)
    end
  end
end

-- If one item of a list has changed, all are saved, so that none mixes with a newer setup's items.
local function table_patch(t, changed)
  local copy, patch = copy_of[t], { set = {}, removed = {}, order = traversal.order_of(t) }
  for key in next, copy do
    if is_index(key) and rawget(t, key) == nil then patch.length = rawlen(t)
    elseif not is_object(key) and rawget(t, key) == nil then patch.removed[key] = true end
  end
  for key, value in next, t do
    if not patch.length and is_index(key) and not same(value, copy[key]) then
      patch.length = rawlen(t)
    end
  end
  for key, value in next, t do
    if patch.length and is_index(key) or changed[value] or not same(value, copy[key]) then
      patch.set[key] = value
    end
  end
  local metatable = metatable_of(t)
  if changed[metatable] or not rawequal(metatable, copy[METATABLE]) then
    patch.metatable = metatable or false
  end
  return patch
end

-- Returns what a new guest has to do to a changed object, or nil if that cannot be known.
function originals.patch_for(object, changed)
  if opaque[object] then return nil end
  if tables[object] then return table_patch(object, changed) end
  if upvalues[object] then return { upvalue(object) } end
  local patch = {}
  for name, id in next, copy_of[object] do patch[name] = changed[id] and id end
  return patch
end

-- Applies a patch, except for its metatable. Returns whether the result is exact.
function originals.apply(object, patch)
  if upvalues[object] then setupvalue(upvalues[object][1], upvalues[object][2], patch[1]) end
  if type(object) ~= "table" then return true end
  local set, length = patch.set, patch.length
  for key in next, object do
    if set[key] == nil and (patch.removed[key] or is_object(key) or length and is_index(key)) then
      rawset(object, key, nil)
    end
  end
  for key, value in next, set do rawset(object, key, value) end
  if patch.order then traversal.set_order(object, patch.order) end
  if length and length ~= rawlen(object) and length < 1 << 20 then
    -- Lua remembers the length that it last found, so let it find one while there are no holes.
    for index = 1, length do rawset(object, index, true) end
    rawlen(object)
    for index = 1, length do rawset(object, index, set[index]) end
  end
  return not length or length == rawlen(object)
end

return originals
