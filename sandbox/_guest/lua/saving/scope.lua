-- Distinguishes the variables that snippets set from the globals that the sandbox provides.
local globals, originals = ...

local concat, format, utf8_len = table.concat, string.format, utf8.len
local next, rawequal, rawget, rawset, type = next, rawequal, rawget, rawset, type

local scope = {}
local built_in, provided = {}, {}
-- Maps each provided global's value to its name, because a lookup in that direction is faster.
local name_of = {}

function scope.is_name(key) return type(key) == "string" and utf8_len(key) end

-- Returns a table's keys as one string for Python, and their number. Each is followed by the byte
-- 253, which is not in UTF-8.
function scope.joined(names)
  if next(names) == nil then return "", 0 end
  local list = {}
  for name in next, names do list[#list + 1] = name .. "\xfd" end
  return concat(list), #list
end

-- Names a table of the sandbox's own, and the objects in it.
function scope.add_library(name, library)
  originals.share(name, library)
  for key, value in next, library do
    if type(value) == "function" or type(value) == "userdata" then
      originals.add_name(name .. "." .. key, value)
    end
  end
end

for name, value in next, globals do
  built_in[name], provided[name], name_of[value] = value, value, name
  if type(value) == "table" then scope.add_library(name, value) end
end
scope.add_library('getmetatable("")', debug.getmetatable(""))
scope.add_library("json.null", globals.json.null)
originals.add_name("getmetatable(json.null)", debug.getmetatable(globals.json.null))
originals.add_name("iterator of pairs", next)
originals.add_name("iterator of ipairs", (ipairs {}))
originals.add_name("iterator of utf8.codes", (utf8.codes("")))
originals.add_name("lax iterator of utf8.codes", (utf8.codes("", true)))

function scope.provide(holder, name, value)
  rawset(holder, name, value)
  originals.set(holder, name, value)
  if rawequal(holder, globals) then provided[name], name_of[value] = value, name end
end

-- Adds a global that every snippet starts with, and that could not be made before this module.
function scope.add_built_in(name, value)
  built_in[name] = value
  scope.provide(globals, name, value)
end

-- Removes one of the host's names, and brings back the built-in that it hid, if there is one.
function scope.withdraw(name)
  if rawequal(rawget(globals, name), provided[name]) then rawset(globals, name, built_in[name]) end
  provided[name] = built_in[name]
  originals.set(globals, name, built_in[name])
end

function scope.provided(name) return provided[name] end

function scope.variables()
  local found, is_name = {}, scope.is_name
  for name, value in next, globals do
    if name_of[value] ~= name and is_name(name) then found[name] = value end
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

return scope
