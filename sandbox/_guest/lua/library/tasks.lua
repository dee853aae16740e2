-- `parallel_map` and `parallel_find`, which run a function on each item in a task of its own.
--
-- A task is a coroutine. When it calls the host, it yields WAIT to its group, which resumes it with
-- the answer. A group inside a task waits in the same way, and so does a snippet's own coroutine
-- inside a task. Where Lua cannot yield, as in the comparison of `table.sort`, the call blocks.
local globals, host, errors, null = ...

local close, create, isyieldable, resume, running, status, yield = coroutine.close,
  coroutine.create, coroutine.isyieldable, coroutine.resume, coroutine.running, coroutine.status,
  coroutine.yield
local math_type, remove, tointeger = math.type, table.remove, math.tointeger
local all, call_as = errors.all, errors.call_as
local error, next, rawequal, setmetatable, type = error, next, rawequal, setmetatable, type

local WAIT = {}
-- A coroutine that has been entered in `resumed` as false becomes true there once it has changed.
local resumed = {}
local tasks = { resumed = resumed }

-- Maps each coroutine that is at work for a task, and can yield all the way to it, to that task.
local task_of = setmetatable({}, { __mode = "k" })
-- The snippet's own coroutines that wait for the host. To other tasks, they look as if running.
local waiting = setmetatable({}, { __mode = "k" })
-- Maps the ticket of each call in flight to the task that made it.
local caller_of = setmetatable({}, { __mode = "v" })
-- The answers that came for another group while a group was blocking.
local set_aside = {}

local function suspendable_task() return isyieldable() and task_of[running()] or nil end

-- Calls --------------------------------------------------------------------------------------------

local Call = {
  __close = function(call)
    if caller_of[call.ticket] then
      caller_of[call.ticket] = nil
      host.ask("cancel", call.ticket)
    end
  end,
}

-- Calls the host with packed arguments, and returns the packed value.
function tasks.call(name, args)
  local task = suspendable_task()
  if not task then return (host.ask("call", name, args)) end
  local call <close> = setmetatable({ ticket = host.ask("start", name, args) }, Call)
  caller_of[call.ticket] = task
  local answer = yield(WAIT)
  caller_of[call.ticket] = nil
  if answer.status == "error" then error(answer.data, 0) end
  return answer.data
end

-- Returns the task of this group that an answer is for, or that has the answer's task below it.
local function task_for(answer, group)
  local task = caller_of[answer.ticket]
  while task and task.group ~= group do task = task.group.parent end
  return task
end

local function next_answer(group)
  if group.parent then return yield(WAIT) end
  for i = 1, #set_aside do
    if task_for(set_aside[i], group) then return remove(set_aside, i) end
  end
  while true do
    local answer = {}
    answer.ticket, answer.status, answer.data = host.ask("wait")
    if task_for(answer, group) then return answer end
    set_aside[#set_aside + 1] = answer
  end
end

-- Groups -------------------------------------------------------------------------------------------

local Group = {
  __close = function(group)
    -- Closing a coroutine closes its `Call`. The order is fixed, because a snippet can observe it.
    for index = group.oldest, group.started do
      local task = group.tasks[index]
      if task then
        task_of[task.thread] = nil
        if not host.halted then close(task.thread) end
      end
    end
    for i = #set_aside, 1, -1 do
      if not caller_of[set_aside[i].ticket] then remove(set_aside, i) end
    end
  end,
}

-- Lets a task run until it waits or ends. Returns whether it has ended, and then its result.
local function advance(task, argument)
  local ok, result = resume(task.thread, argument)
  if not ok then
    errors.keep_stack(result, task.thread)
    error(result, 0)
  end
  if status(task.thread) == "dead" then return true, result end
  if not rawequal(result, WAIT) then
    error("attempt to yield across " .. task.group.name .. ": yield after it has returned", 0)
  end
end

local function checked(name, fn, items, limit)
  local usage = ": call it as " .. name .. "(fn, items, limit), where the limit is optional"
  local metatable = debug.getmetatable(fn)
  if type(fn) ~= "function" and not (metatable and rawget(metatable, "__call")) then
    error(name .. " needs a function first, not " .. type(fn) .. usage, 0)
  end
  if type(items) ~= "table" then error(name .. " needs a list, not " .. type(items) .. usage, 0) end
  local count = #items
  for key in next, items do
    if math_type(key) ~= "integer" or key < 1 or key > count then
      error(name .. " needs a list, and this table has the key " .. tostring(key), 0)
    end
  end
  if limit == nil then return count, (host.ask("at_once")) end
  limit = type(limit) == "number" and tointeger(limit)
  if not limit or limit < 1 then error("the limit of " .. name .. " must be 1 or more", 0) end
  return count, limit
end

-- Runs `fn` on the items. `take` gets each index and result, and returns true to cancel the rest.
local function run_group(name, fn, items, limit, take)
  local count, at_once = checked(name, fn, items, limit)
  local group <close> = setmetatable(
    { name = name, parent = suspendable_task(), tasks = {}, oldest = 1, started = 0 }, Group)
  local function body(item) return (fn(item)) end
  local unfinished = 0
  while group.started < count or unfinished > 0 do
    local task, argument
    if group.started < count and unfinished < at_once then
      group.started, unfinished = group.started + 1, unfinished + 1
      task = { group = group, index = group.started, thread = create(body) }
      group.tasks[task.index], task_of[task.thread], argument = task, task, items[task.index]
    else
      argument = next_answer(group)
      task = task_for(argument, group)
    end
    local has_ended, result = advance(task, argument)
    if has_ended then
      group.tasks[task.index], task_of[task.thread], unfinished = nil, nil, unfinished - 1
      while group.oldest < group.started and not group.tasks[group.oldest] do
        group.oldest = group.oldest + 1
      end
      if take(task.index, result) then return end
    end
  end
end

function globals.parallel_map(fn, items, limit)
  local results = {}
  run_group("parallel_map", fn, items, limit, function(index, result)
    if result == nil then result = null end
    results[index] = result
  end)
  return results
end

function globals.parallel_find(fn, items, limit)
  local found
  run_group("parallel_find", fn, items, limit, function(_, result)
    if result and not rawequal(result, null) then found = result end
    return found
  end)
  return found
end

-- A snippet's own coroutines -----------------------------------------------------------------------

local Resumption = {
  __close = function(resumption)
    local thread = resumption.thread
    task_of[thread] = nil
    if waiting[thread] then -- its task has been cancelled
      waiting[thread] = nil
      if not host.halted then close(thread) end
    end
  end,
}

local function pass_on_waits(thread, ok, ...)
  if not rawequal((...), WAIT) then return ok, ... end
  waiting[thread] = true
  local answer = yield(WAIT)
  waiting[thread] = nil
  return pass_on_waits(thread, resume(thread, answer))
end

local function note_change(thread)
  if resumed[thread] == false then resumed[thread] = true end
end

local function resume_own(thread, ...)
  note_change(thread)
  if waiting[thread] then return false, "cannot resume non-suspended coroutine" end
  local task = suspendable_task()
  if not task or task_of[thread] then return resume(thread, ...) end
  local _ <close> = setmetatable({ thread = thread }, Resumption)
  task_of[thread] = task
  return pass_on_waits(thread, resume(thread, ...))
end

function coroutine.resume(...)
  if type((...)) ~= "thread" then call_as("coroutine.resume", resume, ...) end
  return resume_own(...)
end

function coroutine.status(...)
  if type((...)) ~= "thread" then call_as("coroutine.status", status, ...) end
  return waiting[...] and "normal" or status(...)
end

function coroutine.close(...)
  note_change((...))
  if waiting[...] then error("cannot close a normal coroutine", 2) end
  return all(call_as("coroutine.close", close, ...))
end

local function unwrap(thread, ok, ...)
  if ok then return ... end
  local problem = ...
  if status(thread) == "dead" then
    local closed, while_closing = close(thread)
    if not closed then problem = while_closing end
  end
  error(problem, problem == "not enough memory" and 0 or 2)
end

function coroutine.wrap(...)
  if type((...)) ~= "function" then call_as("coroutine.wrap", create, ...) end
  local thread = create(...)
  return function(...) return unwrap(thread, resume_own(thread, ...)) end
end

return tasks
