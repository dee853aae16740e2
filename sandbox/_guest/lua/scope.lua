-- Distinguishes the variables that snippets set from the globals that the sandbox provides.
local globals = ...

local format, metatable_of, utf8_len = string.format, debug.getmetatable, utf8.len
local next, rawequal, rawget, rawset, type = next, rawequal, rawget, rawset, type

local scope = {}
-- Maps each table that the sandbox provides to a copy of its original contents. The copy also holds
-- the table's original metatable, under the key `provided`, which no snippet can use.
local provided = {}
-- Maps each provided global's value to its name, because a lookup in that direction is faster.
local name_of = {}

local function is_variable_name(name) return type(name) == "string" and utf8_len(name) end

function scope.provide(holder, name, value)
  rawset(holder, name, value)
  provided[holder][name] = value
  if rawequal(holder, globals) then name_of[value] = name end
end

function scope.track(holder)
  provided[holder] = { [provided] = metatable_of(holder) }
  for name, value in next, holder do scope.provide(holder, name, value) end
end

scope.track(globals)
scope.track(metatable_of(""))

-- The names that snippets have added to the library, such as `string.trim`. Snapshots omit them.
scope.additions = {}
for library_name, library in next, globals do
  if type(library) == "table" and not provided[library] then
    scope.track(setmetatable(library, {
      __newindex = function(_, name, value)
        rawset(library, name, value)
        if is_variable_name(name) then scope.additions[library_name .. "." .. name] = true end
      end,
    }))
  end
end

local built_in = {}
for name, value in next, globals do built_in[name] = value end

-- Removes one of the host's names, and brings back the built-in that it hid, if there is one.
function scope.withdraw(name)
  if rawequal(rawget(globals, name), provided[globals][name]) then
    rawset(globals, name, built_in[name])
  end
  provided[globals][name] = built_in[name]
end

function scope.provided(name) return provided[globals][name] end

function scope.variables()
  local found = {}
  for name, value in next, globals do
    if name_of[value] ~= name and is_variable_name(name) then found[name] = value end
  end
  return found
end

-- Maps each variable to its number or boolean, or else to its value's address. Comparing two such
-- maps shows which variables changed, without keeping the old values from being collected.
function scope.identities()
  local found = scope.variables()
  for name, value in next, found do
    local kind = type(value)
    if kind ~= "number" and kind ~= "boolean" then found[name] = format("%p", value) end
  end
  return found
end

-- Takes what the setup has done to the provided tables as their original state.
function scope.accept_changes()
  scope.additions = {}
  for holder, original in next, provided do
    for name in next, original do original[name] = rawget(holder, name) end
    for name, value in next, holder do
      if not (rawequal(holder, globals) and is_variable_name(name)) then original[name] = value end
    end
    original[provided] = metatable_of(holder)
  end
end

-- Returns whether snippets have changed nothing but their variables.
function scope.is_pristine()
  for holder, original in next, provided do
    if not rawequal(metatable_of(holder), original[provided]) then return false end
    for name, value in next, original do
      if name ~= provided and not rawequal(rawget(holder, name), value) then return false end
    end
    for name in next, holder do
      local is_variable = rawequal(holder, globals) and is_variable_name(name)
      if original[name] == nil and not is_variable then return false end
    end
  end
  return true
end

return scope
