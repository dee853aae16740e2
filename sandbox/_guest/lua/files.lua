-- Gives the snippets of a sandbox that has a working folder the parts of `io` and `os` for files.
local globals, host = ...

local concat, find, pack, unpack = table.concat, string.find, table.pack, table.unpack
local error, next, pcall, tostring, type = error, next, pcall, tostring, type
local open, type_of_file, remove, rename = io.open, io.type, os.remove, os.rename

local EACCES = 13
local opened = setmetatable({}, { __mode = "k" })
local file_metatable = debug.getmetatable(io.stdout)
local methods = file_metatable.__index
local close, flush, lines, read = methods.close, methods.flush, methods.lines, methods.read
file_metatable.__metatable = false

-- Returns what a call to Lua's own library returned, or raises its error at the snippet's line.
local function passed_on(ok, ...)
  if not ok then error((...), 2) end
  return ...
end

-- The kernel would refuse these names too, but not under isolation="process".
local function leaves_the_folder(name)
  return type(name) == "string" and (find(name, "^/") or find("/" .. name .. "/", "/%.%.[/\0]"))
end

local function refusal(name)
  return nil, name .. ": Permission denied (the name leaves the working folder)", EACCES
end

-- Stands for standard output, and writes where `print` does.
local stdout = {}
function stdout:write(...)
  local parts = pack(...)
  for i = 1, parts.n do
    local kind = type(parts[i])
    if kind ~= "string" and kind ~= "number" then
      error("bad argument #" .. i .. " to 'write' (string expected, got " .. kind .. ")", 2)
    end
  end
  host.ask("print", concat(parts))
  return self
end
function stdout:flush() return self end
function stdout:setvbuf() return true end
function stdout:close() return nil, "cannot close standard file" end

local io = { stdout = stdout, stderr = stdout }
local input, output = nil, stdout

function io.open(name, ...)
  if leaves_the_folder(name) then return refusal(name) end
  local results = pack(pcall(open, name, ...))
  if results[1] and results[2] then opened[results[2]] = true end
  return passed_on(unpack(results, 1, results.n))
end

local function open_or_fail(name, mode)
  local file, problem = io.open(name, mode)
  if not file then error(problem, 3) end
  return file
end

local function default_input()
  if not input then error("there is no standard input: name a file", 3) end
  return input
end

local function unless_at_the_end(file, ...)
  if ... == nil then close(file) end
  return ...
end

function io.lines(name, ...)
  if name == nil then return lines(default_input(), ...) end
  local file = open_or_fail(name, "r")
  local read_next = lines(file, ...)
  return function() return unless_at_the_end(file, read_next()) end, nil, nil, file
end

function io.input(file)
  if file ~= nil then input = type_of_file(file) and file or open_or_fail(file, "r") end
  return input
end

function io.output(file)
  if file ~= nil then output = io.type(file) and file or open_or_fail(file, "w") end
  return output
end

function io.type(value) return value == stdout and "file" or type_of_file(value) end
function io.read(...) return passed_on(pcall(read, default_input(), ...)) end
function io.write(...) return output:write(...) end
function io.flush() return output:flush() end
function io.close(file) return (file or output):close() end

globals.io = io

function globals.os.remove(name)
  if leaves_the_folder(name) then return refusal(name) end
  return passed_on(pcall(remove, name))
end

function globals.os.rename(old, new)
  if leaves_the_folder(old) then return refusal(old) end
  if leaves_the_folder(new) then return refusal(new) end
  return passed_on(pcall(rename, old, new))
end

local files = {}

-- A script's files are flushed when it exits, so a snippet's are flushed when it ends.
function files.flush()
  for file in next, opened do
    if type_of_file(file) == "file" then flush(file) end
  end
end

function files.is_pristine() return input == nil and output == stdout end

return files
