-- Gives the snippets of a sandbox that has a working folder the parts of `io` and `os` for files.
local globals, host = ...

local concat, find, pack = table.concat, string.find, table.pack
local error, next, pcall, type = error, next, pcall, type

local EACCES = 13
local OUTSIDE = ": Permission denied (the name leaves the working folder)"
local stdin, stdout, stderr = io.stdin, io.stdout, io.stderr
local opened = setmetatable({}, { __mode = "k" })
local file_metatable = debug.getmetatable(stdout)
local methods = file_metatable.__index
local flush, write = methods.flush, methods.write
file_metatable.__metatable = false

-- Returns what a call to Lua's own library returned, or raises its error at the snippet's line.
local function passed_on(ok, ...)
  if not ok then error((...), 2) end
  if io.type((...)) then opened[...] = true end
  return ...
end

-- The kernel would refuse these names too, but not under isolation="process".
local function is_outside(name)
  return type(name) == "string" and (find(name, "^/") or find("/" .. name .. "/", "/%.%.[/\0]"))
end

local function failing_outside(action)
  return function(name, ...)
    if is_outside(name) then return nil, name .. OUTSIDE, EACCES end
    return passed_on(pcall(action, name, ...))
  end
end

local function raising_outside(action)
  return function(name, ...)
    if is_outside(name) then error(name .. OUTSIDE, 2) end
    return passed_on(pcall(action, name, ...))
  end
end

-- What is written to standard output or standard error goes where `print` does.
function methods.write(file, ...)
  if file ~= stdout and file ~= stderr then return passed_on(pcall(write, file, ...)) end
  local parts = pack(...)
  for i = 1, parts.n do
    local kind = type(parts[i])
    if kind ~= "string" and kind ~= "number" then
      error("bad argument #" .. i .. " to 'write' (string expected, got " .. kind .. ")", 2)
    end
  end
  host.ask("print", concat(parts))
  return file
end

globals.io = {
  open = failing_outside(io.open),
  lines = raising_outside(io.lines),
  input = raising_outside(io.input),
  output = raising_outside(io.output),
  write = function(...) return methods.write(io.output(), ...) end,
  close = io.close, flush = io.flush, read = io.read, type = io.type,
  stdin = stdin, stdout = stdout, stderr = stderr,
}

local rename = failing_outside(os.rename)
globals.os.remove = failing_outside(os.remove)
function globals.os.rename(old, new)
  if is_outside(new) then return nil, new .. OUTSIDE, EACCES end
  return rename(old, new)
end

local files = { methods = methods }

-- A script's files are flushed when it exits, so a snippet's are flushed when it ends. This returns
-- the message of a failure, if there was one.
function files.flush()
  local failure
  for file in next, opened do
    if io.type(file) == "file" then
      local ok, problem = flush(file)
      if not ok then failure = "a file that was left open could not be written: " .. problem end
    end
  end
  return failure
end

-- Returns a set that names the default input and the default output, if a snippet has chosen them.
function files.redirected()
  return { ["io.input"] = io.input() ~= stdin or nil, ["io.output"] = io.output() ~= stdout or nil }
end

return files
