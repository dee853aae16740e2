-- The globals that every snippet starts with: the parts of Lua's library that need no files.
local values, host = ...

local concat, match, pack, metatable_of = table.concat, string.match, table.pack, debug.getmetatable
local date, difftime, time, randomseed = os.date, os.difftime, os.time, math.randomseed
local gsub, unpack = string.gsub, string.unpack
local error, load, pcall, select, tostring, type, xpcall =
  error, load, pcall, select, tostring, type, xpcall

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

function globals.setmetatable(t, ...)
  local ok, result = pcall(setmetatable, t, ...)
  if not ok then error(result, 2) end  -- level 2 reports the snippet's line, not this one
  if ... and rawget(..., "__gc") then host.note_finalizer(t) end
  return result
end

-- Once the host has ended a snippet, every function that can catch an error raises it again.
local function unless_halted(...)
  if host.halted then error(host.HALT) end
  return ...
end

local function catching(catch)
  return function(...) return unless_halted(catch(...)) end
end

globals.pcall = catching(pcall)
coroutine.resume, coroutine.close = catching(coroutine.resume), catching(coroutine.close)

function globals.xpcall(body, handler, ...)
  if type(handler) ~= "function" then
    error("bad argument #2 to 'xpcall' (function expected)", 2)
  end
  local function handle(problem)
    if host.halted then return problem end
    return handler(problem)
  end
  return unless_halted(xpcall(body, handle, ...))
end

-- Only source text can be loaded, because malformed bytecode can corrupt the interpreter. So Lua's
-- own `load` gets the mode "t", or the empty mode, which allows nothing.
function globals.load(chunk, name, mode, ...)
  if mode == nil then mode = "bt" end
  if type(mode) ~= "string" and type(mode) ~= "number" then
    error("bad argument #3 to 'load' (string expected, got " .. type(mode) .. ")", 2)
  end
  local environment = globals
  if select("#", ...) > 0 then environment = ... end
  -- Without pcall, the message handler of an enclosing xpcall would rewrite the error's message.
  local ok, loaded, problem =
    unless_halted(pcall(load, chunk, name, match(mode, "t") or "", environment))
  if not ok then error(loaded, 2) end
  if loaded then return loaded end
  if problem == "attempt to load a text chunk (mode is '')" then
    problem = "attempt to load a text chunk (mode is '" .. mode .. "')"
  elseif type(problem) == "string" and match(problem, "^attempt to load a binary chunk") then
    problem = match(mode, "b") and "attempt to load a binary chunk (the sandbox loads only text)"
      or "attempt to load a binary chunk (mode is '" .. mode .. "')"
  end
  return nil, problem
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
  for i = 1, shown.n do shown[i] = show(shown[i]) end
  host.ask("print", concat(shown, "\t") .. "\n")
end

-- Clocks and seeds, which are read through the guest's tape ---------------------------------------

-- Raises an error of Lua's own function as if the snippet had called that function itself.
local function checked(name, ok, ...)
  if ok then return ... end
  local problem = ...
  if type(problem) ~= "string" or problem == "not enough memory" then error(problem, 0) end
  -- This is reached by a tail call, so level 2 is the snippet.
  error(gsub(problem, "^(bad argument #%d+ to )'[^']*'", "%1'" .. name .. "'"), 2)
end

globals.os = { difftime = difftime }

function globals.os.clock() return host.ask("clock") end

function globals.os.time(fields)
  if fields == nil then return host.ask("time") end
  return checked("time", pcall(time, fields))
end

function globals.os.date(format, seconds)
  if seconds == nil then seconds = host.ask("time") end
  return checked("date", pcall(date, format, seconds))
end

local function seed_from(bytes)
  local first, second = unpack("<jj", bytes)
  return randomseed(first, second)
end

function math.randomseed(...)
  host.has_own_seed = select("#", ...) > 0
  if host.has_own_seed then return checked("randomseed", pcall(randomseed, ...)) end
  return seed_from(host.ask("random_bytes", 16))
end

function host.reseed(seed)
  if not host.has_own_seed then seed_from(seed) end
end

return globals, show
