-- `require`, for the modules whose source the host has given.
local globals = ...

local concat = table.concat
local error, load, pcall, select, setmetatable, type = error, load, pcall, select, setmetatable, type

local modules = { used = false }
local names, sources, loaded, loading = {}, {}, {}, {}
local Loading = { __close = function(entry) loading[entry.name] = nil end }

function modules.add(name, source) names[#names + 1], sources[name] = name, source end

function modules.has(name) return sources[name] ~= nil end

function modules.require(name)
  if type(name) ~= "string" then error("require needs a module's name, not " .. type(name), 2) end
  if not sources[name] then
    error("module '" .. name .. "' not found. The modules are " .. concat(names, ", ")
      .. ". json, string, table, math and the rest are globals.", 2)
  end
  modules.used = true
  if loaded[name] ~= nil then return loaded[name] end
  if loading[name] then error("module '" .. name .. "' is required while it is still loading", 2) end
  -- Without pcall, the message handler of an enclosing xpcall would rewrite the error's message.
  local chunk, problem = select(2, pcall(load, sources[name], "=module " .. name, "t", globals))
  if not chunk then error(problem, 0) end
  loading[name] = true
  local _ <close> = setmetatable({ name = name }, Loading)
  local value = chunk(name)
  if value == nil then value = true end
  loaded[name] = value
  return value
end

return modules
