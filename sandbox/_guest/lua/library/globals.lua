-- The globals that every snippet starts with: the parts of Lua's library that need no files.
local values, host, errors = ...

local concat, match, pack, metatable_of = table.concat, string.match, table.pack, debug.getmetatable
local date, difftime, time, randomseed = os.date, os.difftime, os.time, math.randomseed
local call_as, unpack = errors.call_as, string.unpack
local error, load, pcall, rawget, select, setmetatable, tostring, type, xpcall =
  error, load, pcall, rawget, select, setmetatable, tostring, type, xpcall

local TEXT = { string = true, number = true }
local globals = {}
for _, name in ipairs {
  "_VERSION", "assert", "collectgarbage", "error", "getmetatable", "ipairs",
  "rawequal", "rawget", "rawlen", "rawset", "select", "tonumber", "tostring",
  "type", "coroutine", "math", "string", "table", "utf8",
} do
  globals[name] = _G[name]
end
globals._G = globals
host.dump, string.dump = string.dump, nil

-- The objects whose finalizers have yet to run, by the numbers that give their order. Lua takes an
-- object out of a table with weak values just before it runs the finalizer.
host.finalizable = setmetatable({}, { __mode = "v" })
host.finalizer_numbers = setmetatable({}, { __mode = "k" })
local last_number = 0

function host.note_finalizer(t, number)
  host.has_finalizers = true
  if host.finalizable[host.finalizer_numbers[t]] then return end
  number = number or last_number + 1
  host.finalizable[number], host.finalizer_numbers[t] = t, number
  if number > last_number then last_number = number end
end

function globals.setmetatable(...)
  if not pcall(setmetatable, ...) then call_as("setmetatable", setmetatable, ...) end
  local t, metatable = ...
  host.metatables_set = host.metatables_set + 1
  if metatable and rawget(metatable, "__gc") ~= nil then host.note_finalizer(t) end
  return t
end

-- Once the host has ended a snippet, every function that can catch an error raises it again.
local function unless_halted(...)
  if host.halted then error(host.HALT) end
  return ...
end

local function catching(catch)
  return function(...) return unless_halted(catch(...)) end
end

coroutine.resume, coroutine.close = catching(coroutine.resume), catching(coroutine.close)

function globals.pcall(...)
  if ... == nil and select("#", ...) == 0 then call_as("pcall", pcall) end
  return unless_halted(pcall(...))
end

function globals.xpcall(...)
  local body, handler = ...
  if type(handler) ~= "function" then call_as("xpcall", xpcall, ...) end
  local function handle(problem)
    if host.halted then return problem end
    return handler(problem)
  end
  return unless_halted(xpcall(body, handle, select(3, ...)))
end

-- Only source text can be loaded, because malformed bytecode can corrupt the interpreter. So Lua's
-- own `load` gets the mode "t", or the empty mode, which allows nothing.
function globals.load(...)
  local chunk, name, mode, environment = ...
  if mode == nil then mode = "bt" end
  if not TEXT[type(mode)] or select("#", ...) == 0 then call_as("load", load, ...) end
  mode = match(mode, "^[^\0]*")
  if select("#", ...) < 4 then environment = globals end
  local loaded, problem =
    unless_halted(call_as("load", load, chunk, name, match(mode, "t") or "", environment))
  if loaded then return loaded end
  if problem == "attempt to load a text chunk (mode is '')" then
    problem = "attempt to load a text chunk (mode is '" .. mode .. "')"
  elseif type(problem) == "string" and match(problem, "^attempt to load a binary chunk") then
    problem = match(mode, "b") and "attempt to load a binary chunk (the sandbox loads only text)"
      or "attempt to load a binary chunk (mode is '" .. mode .. "')"
  end
  return nil, errors.returned_as("load", problem)
end

globals.json = {
  null = values.null,
  encode = function(value) return host.ask("to_json", values.encode(value)) end,
  decode = function(text)
    if type(text) ~= "string" then error("json.decode needs a string, not " .. type(text), 2) end
    return values.decode(host.ask("from_json", text))
  end,
}

-- A table is shown by its contents, because its address tells a reader nothing.
local function show(value)
  local metatable = metatable_of(value)
  if type(value) == "table" and not (metatable and rawget(metatable, "__tostring")) then
    local ok, packed = pcall(values.encode, value, nil, true)
    if ok then return host.ask("show", packed) end
  end
  return tostring(value)
end

function globals.print(...)
  local shown = pack(...)
  for i = 1, shown.n do
    local value = shown[i]
    shown[i] = TEXT[type(value)] and tostring(value) or call_as("print", show, value)
  end
  host.ask("print", concat(shown, "\t") .. "\n")
end

-- Clocks and seeds, which are read through the guest's tape ---------------------------------------

globals.os = { difftime = difftime }

function globals.os.clock() return host.ask("clock") end

function globals.os.time(fields)
  if fields == nil then return host.ask("time") end
  return (call_as("os.time", time, fields))
end

function globals.os.date(format, seconds)
  if seconds == nil then seconds = host.ask("time") end
  return (call_as("os.date", date, format, seconds))
end

local function seed_from(bytes)
  local first, second = unpack("<jj", bytes)
  return randomseed(first, second)
end

function math.randomseed(...)
  if select("#", ...) > 0 then
    local first, second = call_as("math.randomseed", randomseed, ...)
    host.has_own_seed = true
    return first, second
  end
  host.has_own_seed = false
  return seed_from(host.ask("random_bytes", 16))
end

function host.reseed(seed)
  if not host.has_own_seed then seed_from(seed) end
end

return globals, show
