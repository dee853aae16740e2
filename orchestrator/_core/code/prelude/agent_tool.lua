-- AgentTool's half inside a Lua sandbox. Each adapter wraps one of the host's functions.
local sandbox = ...

local error, getmetatable, rawequal, rawget, select, setmetatable, type =
  error, getmetatable, rawequal, rawget, select, setmetatable, type

-- An outcome is {"ok", value} or {"cancel", reason}. Any changed or removed files follow.
local Outcome, OutcomeWithFiles, OutcomeWithRemovals = {}, {}, {}
local kinds = { Outcome, OutcomeWithFiles, OutcomeWithRemovals }
sandbox.add_kind("outcome", Outcome, 2)
sandbox.add_kind("outcome with files", OutcomeWithFiles, 3)
sandbox.add_kind("outcome with removals", OutcomeWithRemovals, 4)

local function unwrap(outcome)
  local kind = getmetatable(outcome)
  if kind ~= Outcome and kind ~= OutcomeWithFiles and kind ~= OutcomeWithRemovals then
    error("write r:unwrap(), with a colon", 2)
  end
  if not outcome.ok then error(outcome.reason.error .. ": " .. outcome.reason.message, 0) end
  return outcome.value
end

-- A snapshot can refer by name to the functions in a kind's metatable.
Outcome.unwrap = unwrap

function Outcome.__index(outcome, key)
  local ok = rawget(outcome, 1) == "ok"
  if key == "ok" then return ok end
  if key == "unwrap" then return unwrap end
  if key == "files" then return rawget(outcome, 3) or {} end
  if key == "removed" then return rawget(outcome, 4) or {} end
  if key == (ok and "value" or "reason") then return rawget(outcome, 2) end
end

function Outcome.__tostring(outcome)
  return "{" .. outcome[1] .. ", " .. sandbox.show(outcome[2]) .. "}"
end

for i = 2, #kinds do kinds[i].__index, kinds[i].__tostring = Outcome.__index, Outcome.__tostring end

local function outcome(pair)
  if rawequal(pair[2], sandbox.null) then pair[2] = nil end
  return setmetatable(pair, kinds[pair[4] and 3 or pair[3] and 2 or 1])
end

-- Reads the files that a list names. The host takes only a map of names to contents.
local function contents(files)
  if type(files) == "string" then files = { files } end
  if type(files) ~= "table" or #files == 0 then return files end
  local read = {}
  for i = 1, #files do
    local file, problem = io.open(files[i], "rb")
    if not file then error(problem, 0) end
    read[files[i]] = file:read("a") or true -- a folder cannot be read
    file:close()
  end
  return read
end

local function send(call, ...)
  if select("#", ...) ~= 4 then return call(...) end
  local agent, task, inputs, files = ...
  return call(agent, task, inputs, contents(files))
end

local function send_tasks(call, tasks, ...)
  local copies, has_files = {}, false
  for i = 1, type(tasks) == "table" and #tasks or 0 do
    local task = tasks[i]
    local files = type(task) == "table" and task[4]
    copies[i] = files and { task[1], task[2], task[3], contents(files) } or task
    has_files = has_files or files
  end
  return call(has_files and copies or tasks, ...)
end

local function task_for(task, previous)
  if type(task) == "function" then return task(previous) end
  return task
end

local adapters = {}

function adapters.outcome(call)
  return function(...) return outcome(call(...)) end
end

function adapters.call(call)
  return function(...) return outcome(send(call, ...)) end
end

function adapters.cast(call)
  return function(...)
    local reply = send(call, ...)
    return reply == "ok" and reply or outcome(reply)
  end
end

function adapters.parallel(call)
  return function(...) return outcome(send_tasks(call, ...)) end
end

function adapters.gather(call)
  return function(...)
    local pairs = send_tasks(call, ...)
    for i = 1, #pairs do outcome(pairs[i]) end
    return pairs
  end
end

function adapters.pipeline(check)
  return function(steps)
    local agents = {}
    for i = 1, type(steps) == "table" and #steps or 1 do
      local step = type(steps) == "table" and steps[i]
      if type(step) ~= "table" then error("pipeline takes a list of {Agent, task} steps", 0) end
      agents[i] = step[1] or sandbox.null
    end
    check(agents)
    local result = outcome { "ok" }
    for i = 1, #steps do
      local task = task_for(steps[i][2], result.value)
      result = outcome(sandbox.call_host("AgentTool.call", agents[i], task))
      if not result.ok then break end
    end
    return result
  end
end

function adapters.and_then(call)
  return function(previous, agent, task)
    local status = type(previous) == "table" and previous[1]
    if status ~= "ok" and status ~= "cancel" then
      error("and_then takes an outcome first, then the agent and its task", 0)
    end
    previous = outcome { status, previous[2], previous[3], previous[4] }
    if not previous.ok then return previous end
    return outcome(call(agent, task_for(task, previous.value)))
  end
end

return adapters
