-- `require`, for Lua's libraries and the host's modules. Any other name is left to the folder's.
--
-- A snapshot refers to a module's objects by name, and a new guest loads the module again. That is
-- exact only if loading it neither depended on the guest's state nor changed it. Any other module
-- is saved by value.
local globals, host, errors, originals, folder_modules = ...

local concat, find, len, setupvalue = table.concat, string.find, string.len, debug.setupvalue
local error, load, next, pcall, rawequal, select, setmetatable, type =
  error, load, next, pcall, rawequal, select, setmetatable, type

-- Through these globals, a module can reach state that is not watched.
local UNWATCHED = { _G = true, load = true, io = true, package = true, os = globals.io ~= nil }
local LIBRARIES = {}
for _, name in ipairs { "_G", "coroutine", "io", "json", "math", "os", "string", "table", "utf8" } do
  LIBRARIES[name] = globals[name]
end
local names, sources, versions, loaded, loading = {}, {}, {}, {}, {}
local modules = {
  loaded = loaded,
  -- Maps the chunk name of each module that is saved by value to an object, whose name stands for
  -- the module's source. What holds that object is lost in a guest that has another source.
  by_value = {},
  is_in_setup = false,
}
originals.share("loaded modules", loaded)

local Loading = {
  __close = function(entry)
    loading[entry.name] = nil
    if entry.is_watched then setupvalue(entry.chunk, 1, globals) end
  end,
}

local function note_dependence()
  for _, entry in next, loading do entry.is_repeatable = false end
end

local function is_constant(name, value)
  if value == nil then return originals.child(globals, name) == nil end
  local parent = originals.parent_of[value]
  return not UNWATCHED[name] and originals.is_unchanged(globals, name, value)
    and (not parent or parent == originals.ROOT)
end

-- A module has this in place of the globals while it is loading.
local watched_globals = setmetatable({}, {
  __index = function(_, name)
    local value = globals[name]
    if not is_constant(name, value) then note_dependence() end
    return value
  end,
  __newindex = function(_, name, value)
    note_dependence()
    globals[name] = value
  end,
})

local function has_changed_state(has_required)
  local changed, found = has_required and originals.changed() or {}, false
  originals.each_changed_field(changed, function(holder, key, value)
    if rawequal(holder, loaded) then found = found or changed[value]
    else found = found or not rawequal(holder, globals) or type(key) ~= "string" end
  end)
  return found
end

local function run(name, chunk)
  local is_watched = not (modules.is_in_setup or host.is_restoring or find(sources[name], "_ENV"))
  local entry <close> = setmetatable(
    { name = name, chunk = chunk, is_watched = is_watched, is_repeatable = is_watched }, Loading)
  loading[name] = entry
  if is_watched then setupvalue(chunk, 1, watched_globals) end
  local effects, random_state = host.effects, host.ask("random_state")
  local value = chunk(name)
  return value, entry.is_repeatable and effects == host.effects
    and random_state == host.ask("random_state") and not has_changed_state(entry.has_required)
end

local function load_module(name)
  if loading[name] then
    error("module '" .. name .. "' is required while it is still loading", 3)
  end
  -- Without pcall, the message handler of an enclosing xpcall would rewrite the error's message.
  local chunk, problem = select(2, pcall(load, sources[name], "=module " .. name, "t", globals))
  if not chunk then error(problem, 0) end
  local value, is_repeatable = run(name, chunk)
  if value == nil then value = true end
  if is_repeatable or host.is_restoring then originals.record(modules.require, { [name] = value })
  elseif not modules.is_in_setup then modules.keep_by_value(name) end
  loaded[name] = value
end

function modules.keep_by_value(name) modules.by_value["=module " .. name] = versions[name] end

function modules.add(name, source, digest)
  names[#names + 1], sources[name], versions[name] = name, source, {}
  originals.add_name("module " .. name .. " " .. digest, versions[name])
end

function modules.has(name) return sources[name] ~= nil end

-- Returns why `require` cannot give `name`, or nil if it can.
function modules.refusal(name)
  if sources[name] or LIBRARIES[name] then return nil end
  local no_file = folder_modules and folder_modules.refusal(name)
  if folder_modules and not no_file then return nil end
  local others = names[1] and "The modules are " .. concat(names, ", ") .. ". "
  return "module '" .. name .. "' not found. " .. (no_file and no_file .. " " or "")
    .. (others or no_file and "" or "There are no modules to load. ")
    .. "json, string, table, math and the rest are globals."
end

local function library(name)
  host.before_read(globals, name)
  if not is_constant(name, LIBRARIES[name]) then note_dependence() end
  return LIBRARIES[name]
end

function modules.require(...)
  -- `string.len` checks its argument as Lua's own `require` does.
  errors.call_as("require", len, ...)
  local name = ... .. ""
  if folder_modules and not (sources[name] or LIBRARIES[name]) then
    note_dependence()
    local value = folder_modules.require(name)
    if value ~= nil then return value end
  end
  local refusal = modules.refusal(name)
  if refusal then error(refusal, 2) end
  if not sources[name] then return library(name) end
  host.before_read(loaded, name)
  for _, entry in next, loading do entry.has_required = true end
  if not loaded[name] then load_module(name) end
  if modules.by_value["=module " .. name] then note_dependence() end
  return loaded[name]
end

originals.add_name("require", modules.require)

return modules
