-- Makes an error in one of our replacements look like that of the function which it replaces.
--
-- Lua's own functions put their caller's line before a message, and use the name that the caller
-- knows them by. So a replacement has Lua's own function raise the error, and then corrects both.
local getinfo, running = debug.getinfo, coroutine.running
local format, match = string.format, string.match
local error, rawequal, tonumber, type, xpcall = error, rawequal, tonumber, type, xpcall

local STACK_DEPTH = 200
local errors = {}

-- Stacks -------------------------------------------------------------------------------------------

-- The error that we last caught and raised again, and the levels of the stack that it then lost.
local last_problem, last_stack

function errors.begin_run() last_problem, last_stack = nil, nil end

-- Returns the stack of an error, from the level `first` of a thread to the function `boundary`.
local function stack_of(problem, thread, first, boundary)
  local stack = last_stack and rawequal(problem, last_problem) and last_stack or {}
  last_stack = nil
  for level = first, STACK_DEPTH do
    local info = getinfo(thread, level, "Slnf")
    if not info or info.func == boundary then break end
    stack[#stack + 1], info.func = info, nil
  end
  return stack
end

-- For a message handler: returns the whole stack of an error.
function errors.stack_of(problem) return stack_of(problem, running(), 2) end

-- Keeps the stack of a coroutine that has failed, for when its error is raised again.
function errors.keep_stack(problem, thread)
  last_stack, last_problem = stack_of(problem, thread, 0), problem
end

-- Messages -----------------------------------------------------------------------------------------

-- Returns `message` as the function at `level` would word it, if it were Lua's own `name`.
local function reworded(message, name, level)
  local called, caller = getinfo(level + 1, "nt"), getinfo(level + 2, "Sl")
  local number, reason = match(message, "^bad argument #(%d+) to '[^']*' (.*)")
  if number then
    -- A tail call leaves no record of the name that it used.
    name = called.name or called.istailcall and match(name, "[^.]*$") or name
    number = tonumber(number) - (called.namewhat == "method" and 1 or 0)
    message = number == 0 and format("calling '%s' on bad self %s", name, reason)
      or format("bad argument #%d to '%s' %s", number, name, reason)
  end
  if not caller or caller.currentline <= 0 or caller.source == "=sandbox" then return message end
  return format("%s:%d: ", caller.short_src, caller.currentline) .. message
end

-- Returns what follows the position in an error, if that position is in one of our files.
local function own_message(problem)
  return type(problem) == "string" and match(problem, "^sandbox:%d+: (.*)")
end

local function all(...) return ... end

-- This is the caller whose position Lua's own function reports.
local function call(fn, ...) return all(fn(...)) end

local function handle(problem)
  last_stack, last_problem = stack_of(problem, running(), 2, call), problem
  return problem
end

local function results(name, ok, ...)
  if ok then return ... end
  local message = own_message((...))
  error(message and reworded(message, name, 2) or (...), 0)
end

-- Calls `fn` for the replacement of `name`, which has to call this directly and not as a tail call.
function errors.call_as(name, fn, ...) return results(name, xpcall(call, handle, fn, ...)) end

-- Returns its arguments. `return all(f())` gives the results of `f` without a tail call.
errors.all = all

-- Corrects an error that the replacement of `name` returns, and does not raise.
function errors.returned_as(name, problem)
  local message = own_message(problem)
  return message and reworded(message, name, 2) or problem
end

return errors
