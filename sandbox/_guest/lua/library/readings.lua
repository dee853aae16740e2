-- The functions that read a clock or draw a seed, which they do through the guest's tape.
local globals, host = ...

local date, difftime, time, randomseed = os.date, os.difftime, os.time, math.randomseed
local gsub, unpack = string.gsub, string.unpack
local error, pcall, select, type = error, pcall, select, type

local readings = {}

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

function readings.reseed(seed)
  if not host.has_own_seed then seed_from(seed) end
end

return readings
