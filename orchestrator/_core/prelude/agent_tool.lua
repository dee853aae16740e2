-- AgentTool's half inside a Lua sandbox. Each adapter wraps one of the host's functions.
local sandbox = ...

local error, getmetatable, rawequal, rawget, setmetatable, type =
  error, getmetatable, rawequal, rawget, setmetatable, type

local Outcome = {}
sandbox.add_kind("outcome", Outcome, 2)

local function unwrap(outcome)
  if getmetatable(outcome) ~= Outcome then error("write r:unwrap(), with a colon", 2) end
  if not outcome.ok then error(outcome.reason.error .. ": " .. outcome.reason.message, 0) end
  return outcome.value
end

function Outcome.__index(outcome, key)
  local ok = rawget(outcome, 1) == "ok"
  if key == "ok" then return ok end
  if key == "unwrap" then return unwrap end
  if key == (ok and "value" or "reason") then return rawget(outcome, 2) end
end

function Outcome.__tostring(outcome)
  return "{" .. outcome[1] .. ", " .. sandbox.show(outcome[2]) .. "}"
end

local function outcome(pair)
  if rawequal(pair[2], sandbox.null) then pair[2] = nil end
  return setmetatable(pair, Outcome)
end

local function task_for(task, previous)
  if type(task) == "function" then return task(previous) end
  return task
end

local adapters = {}

function adapters.outcome(call)
  return function(...) return outcome(call(...)) end
end

function adapters.outcomes(call)
  return function(...)
    local pairs = call(...)
    for i = 1, #pairs do outcome(pairs[i]) end
    return pairs
  end
end

function adapters.cast(call)
  return function(...)
    local reply = call(...)
    return reply == "ok" and reply or outcome(reply)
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
    previous = outcome { status, previous[2] }
    if not previous.ok then return previous end
    return outcome(call(agent, task_for(task, previous.value)))
  end
end

return adapters
