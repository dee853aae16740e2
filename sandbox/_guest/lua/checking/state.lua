-- Tells the check what the globals hold. It uses raw access, so that no snippet's code runs.
local globals, host, values, scope = ...

local getinfo, getupvalue, metatable_of = debug.getinfo, debug.getupvalue, debug.getmetatable
local next, rawequal, rawget, type = next, rawequal, rawget, type

local OTHER = ""
local LEADS_ON = { table = true, ["function"] = true, thread = true }
local state = {}

-- Returns the host's name for the value of a global or of its field, OTHER, or nil if it has none.
function state.look_up(name, member)
  local holder = member and rawget(globals, name) or globals
  if type(holder) ~= "table" or member and rawequal(holder, globals) then return OTHER end
  local value = rawget(holder, member or name)
  if value ~= nil then return values.names[value] or OTHER end
  local metatable = metatable_of(holder)
  return metatable and rawget(metatable, "__index") ~= nil and OTHER or nil
end

function state.is_variable(name)
  local value = rawget(globals, name)
  return value ~= nil and not rawequal(value, scope.provided(name))
end

-- Returns the bytecode of the snippets' functions that a global leads to, or nil if that global
-- also leads to code that cannot be read, or to the table of globals itself.
function state.dumps_behind(name)
  local found, seen, pending = {}, {}, { rawget(globals, name) }
  local is_provided = not state.is_variable(name)
  local function add(value)
    if LEADS_ON[type(value)] and not seen[value] then
      seen[value], pending[#pending + 1] = true, value
    end
  end
  while #pending > 0 do
    local value = pending[#pending]
    pending[#pending] = nil
    if type(value) == "thread" or rawequal(value, globals) then return nil end
    if type(value) == "table" then
      for key, item in next, value do add(key) add(item) end
      local metatable = metatable_of(value)
      if not (values.kinds[metatable] or values.names[value] or rawequal(value, values.null)) then
        add(metatable)
      end
    elseif type(value) == "function" and not values.names[value] then
      local info = getinfo(value, "Su")
      if info.source ~= "=sandbox" then
        if info.what ~= "C" then found[#found + 1] = host.dump(value) end
        for i = 1, info.nups do
          local upvalue, item = getupvalue(value, i)
          if not (upvalue == "_ENV" and rawequal(item, globals)) then add(item) end
        end
      elseif not is_provided then
        return nil
      end
    end
  end
  return found
end

return state
