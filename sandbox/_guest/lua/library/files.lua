-- Gives the snippets of a sandbox that has a working folder the parts of `io` and `os` for files.
local globals, host, errors = ...

local concat, pack, unpack = table.concat, table.pack, table.unpack
local find, format, gmatch = string.find, string.format, string.gmatch
local all, call_as, math_type = errors.all, errors.call_as, math.type
local error, next, rawequal, type = error, next, rawequal, type

local ENOENT, EACCES, EXDEV = 2, 13, 18
local OUTSIDE = ": Permission denied (the name leaves the working folder)"
local stdin, stdout, stderr = io.stdin, io.stdout, io.stderr
local opened = setmetatable({}, { __mode = "k" })
local file_metatable = debug.getmetatable(stdout)
local methods = file_metatable.__index
local flush, write = methods.flush, methods.write
file_metatable.__metatable = false

local function note_opened(...)
  if io.type((...)) then opened[...] = true end
  return ...
end

-- The kernel would refuse these names too, but not under isolation="process".
local function is_outside(name)
  return type(name) == "string" and (find(name, "^/") or find("/" .. name .. "/", "/%.%.[/\0]"))
end

host.is_outside = is_outside

-- Passes on the results of an action on a file. If that is missing, it names one that looks alike.
local function with_hint(name, ...)
  local _, message, code = ...
  if code == EXDEV then return nil, host.ask("cannot_move") .. ".", code end
  local hint = code == ENOENT and type(name) == "string" and host.ask("missing_file", name) or ""
  if hint == "" then return ... end
  return nil, message .. ". " .. hint, code
end

local function failing_outside(action_name, action)
  return function(...)
    if is_outside(...) then return nil, ... .. OUTSIDE, EACCES end
    return with_hint((...), note_opened(call_as(action_name, action, ...)))
  end
end

local function raising_outside(action_name, action)
  return function(...)
    if is_outside(...) then error(... .. OUTSIDE, 2) end
    return note_opened(call_as(action_name, action, ...))
  end
end

-- What is written to standard output or standard error goes where `print` does.
local function is_printed(file) return rawequal(file, stdout) or rawequal(file, stderr) end

-- Prints the arguments from `first` on. If one cannot be written, this stops and returns them all.
local function print_from(first, ...)
  local parts, last = pack(...), first - 1
  while type(parts[last + 1]) == "string" or type(parts[last + 1]) == "number" do
    last = last + 1
    if math_type(parts[last]) == "float" then parts[last] = format("%.14g", parts[last]) end
  end
  host.ask("print", concat(parts, "", first, last))
  if last == parts.n then return nil end
  -- Lua's own function gets these so as to raise its error, and must not write anything.
  for i = first, last do parts[i] = "" end
  return parts
end

function methods.write(...)
  if not is_printed((...)) then return all(call_as("?", write, ...)) end
  local refused = print_from(2, ...)
  if refused then call_as("?", write, unpack(refused, 1, refused.n)) end
  return (...)
end

local function write_to_output(...)
  if not is_printed(io.output()) then return all(call_as("io.write", io.write, ...)) end
  local refused = print_from(1, ...)
  if refused then call_as("io.write", io.write, unpack(refused, 1, refused.n)) end
  return io.output()
end

globals.io = {
  open = failing_outside("io.open", io.open),
  lines = raising_outside("io.lines", io.lines),
  input = raising_outside("io.input", io.input),
  output = raising_outside("io.output", io.output),
  write = write_to_output,
  close = io.close, flush = io.flush, read = io.read, type = io.type,
  stdin = stdin, stdout = stdout, stderr = stderr,
}

globals.os.remove = failing_outside("os.remove", os.remove)

function globals.os.rename(...)
  local old, new = ...
  local outside = is_outside(new) and new or is_outside(old) and old
  if outside then return nil, outside .. OUTSIDE, EACCES end
  return with_hint(old, call_as("os.rename", os.rename, ...))
end

-- Returns the names in a folder, sorted by their bytes. Those of folders end with a slash.
function globals.os.listdir(folder)
  if folder == nil or folder == "" then folder = "." end
  if type(folder) ~= "string" then
    error("bad argument #1 to 'listdir' (string expected, got " .. type(folder) .. ")", 2)
  end
  if is_outside(folder) then return nil, folder .. OUTSIDE, EACCES end
  local listing, code = host.ask("list_folder", folder)
  if code then return with_hint(folder, nil, folder .. ": " .. listing, code) end
  local names = {}
  for name in gmatch(listing, "[^\0]+") do names[#names + 1] = name end
  return names
end

globals.package = { path = "./?.lua;./?/init.lua", loaded = {} }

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
