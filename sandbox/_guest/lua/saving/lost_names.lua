-- Stops a resumed run if it reads a name that was lost, before it has set that name.
--
-- The name is taken out of its table, which gets a metatable that notices a read. The functions
-- that could see past that metatable are replaced for the run.
local globals, host, originals, modules = ...

local find, match = string.find, string.match
local metatable_of, set_metatable = debug.getmetatable, debug.setmetatable
local next, rawequal, rawget, rawset, type = next, rawequal, rawget, rawset, type

local lost_names = {}
-- Maps each table that has lost keys to its guard: the `names` of those keys, the `values` that
-- they had, and the table's `own` metatable.
local guards = {}

function host.before_read(holder, key)
  local name = guards[holder] and guards[holder].names[key]
  if name and rawget(holder, key) == nil then host.ask("stop", name) end
end

local function index(holder, key)
  host.before_read(holder, key)
  local own = guards[holder].own
  local handler = own and rawget(own, "__index")
  if type(handler) == "function" then return handler(holder, key) end
  if handler ~= nil then return handler[key] end
end

local function assign(holder, key, value)
  local guard = guards[holder]
  local handler = guard.own and rawget(guard.own, "__newindex")
  if guard.names[key] then guard.names[key], guard.values[key], handler = nil, nil, nil end
  if type(handler) == "function" then return handler(holder, key, value) end
  if handler ~= nil then handler[key] = value else rawset(holder, key, value) end
end

local function install(holder)
  local metatable = {}
  guards[holder].own = metatable_of(holder)
  for key, value in next, guards[holder].own or {} do metatable[key] = value end
  metatable.__index, metatable.__newindex = index, assign
  set_metatable(holder, metatable)
end

local function with_own_metatable(original, holder, ...)
  set_metatable(holder, guards[holder].own)
  local _ <close> = setmetatable({}, { __close = function() install(holder) end })
  return (original(holder, ...))
end

local function traverse(original, holder, ...)
  for key in next, guards[holder].names do host.before_read(holder, key) end
  return original(holder, ...)
end

local function raw_read(original, holder, key)
  host.before_read(holder, key)
  return original(holder, key)
end

local original_of, replacement_of = {}, {}
for name, guarded in next, {
  getmetatable = with_own_metatable, setmetatable = with_own_metatable,
  next = traverse, pairs = traverse, rawget = raw_read,
} do
  local original = globals[name]
  local function replacement(...)
    if guards[(...)] then return guarded(original, ...) end
    return original(...)
  end
  original_of[name], replacement_of[name] = original, replacement
  -- A snippet may keep the replacement, and a new guest then has the original in its place.
  originals.add_name("_G." .. name, replacement)
  originals.add_name("_G." .. name, original)
end

local function swap(old, new)
  for name, value in next, old do
    if rawequal(rawget(globals, name), value) then rawset(globals, name, new[name]) end
  end
end

local function guard(holder, key, name)
  if not guards[holder] then
    guards[holder] = { names = {}, values = {} }
    if not rawequal(holder, modules.loaded) then install(holder) end
  end
  if guards[holder].names[key] then return end
  guards[holder].names[key], guards[holder].values[key] = name, rawget(holder, key)
  rawset(holder, key, nil)
end

function lost_names.add(name)
  -- No one read shows that a run depends on a metatable, or on a key that has no name.
  if find(name, "^getmetatable%(") or find(name, "%[%.%.%.%]$") then host.ask("stop", name) end
  swap(original_of, replacement_of)
  local library, key = match(name, "^(package%.loaded)%.(.+)$")
  if not library then library, key = match(name, "^(.+)%.([^.]+)$") end
  local holder = library and (originals.child(originals.ROOT, "host " .. library)
    or originals.child(originals.ROOT, library))
  if name == "io.input" or name == "io.output" then guard(globals, "io", name)
  elseif type(holder) == "table" then guard(holder, key, name) end
  if modules.has(name) then guard(modules.loaded, name, name) end
  guard(globals, name, name)
end

function lost_names.clear()
  for holder, each in next, guards do
    set_metatable(holder, each.own)
    for key, value in next, each.values do
      if rawget(holder, key) == nil then rawset(holder, key, value) end
    end
  end
  guards = {}
  swap(replacement_of, original_of)
end

return lost_names
