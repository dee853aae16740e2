-- Keeps what the setup has defined out of snapshots, because every new guest defines it again.
--
-- A name of the setup's becomes a variable when a snippet rebinds it, or changes its data.
local snapshot, bounds = ...

local sort = table.sort
local next, rawequal, type = next, rawequal, type

local ROOM = bounds.WATCHED_SETUP_VALUE_SIZE
-- `watched_size` is how many bytes `leave_out` has to encode, to find the data that has changed.
local setup_values = { watched_size = 0 }
local defined, watched = {}, {}

function setup_values.record(variables)
  local names = {}
  for name in next, variables do names[#names + 1] = name end
  sort(names)
  defined = variables
  for i = 1, #names do
    local value = variables[names[i]]
    local kind = type(value)
    if kind == "table" or kind == "function" or kind == "thread" then
      snapshot.add_alias("setup " .. names[i], value)
    end
  end
  for _, value in next, variables do
    local original = type(value) == "table" and not watched[value] and snapshot.encode(value, ROOM)
    if original then
      watched[value] = original
      setup_values.watched_size = setup_values.watched_size + #original
    end
  end
end

local function release_changed()
  local found = false
  for value, original in next, watched do
    if snapshot.encode(value, ROOM) ~= original then
      found, watched[value] = true, nil
      setup_values.watched_size = setup_values.watched_size - #original
      snapshot.stop_using_alias(value)
      for name, each in next, defined do
        if rawequal(each, value) then defined[name] = nil end
      end
    end
  end
  return found
end

function setup_values.leave_out(variables)
  -- One change can cause another, because a value refers to the setup's other values by name.
  while release_changed() do end
  for name, value in next, defined do
    if rawequal(variables[name], value) then variables[name] = nil end
  end
  return variables
end

function setup_values.defines(name) return defined[name] ~= nil end

function setup_values.are_all_in(variables)
  for name in next, defined do
    if variables[name] == nil then return false end
  end
  return true
end

return setup_values
