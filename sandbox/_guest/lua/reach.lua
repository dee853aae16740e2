-- Works out whether a run could have got hold of a variable's data without naming a variable.
--
-- It could do so through the table of globals, or through a hook that an earlier run has left, such
-- as a function added to `string`. Where there is any doubt, all the variables are saved.
local host, scope, setup_values = ...

local gmatch, next, type = string.gmatch, next, type

-- These may lead to the variables in their own run. So may `io`, whose files are never checked.
local REFLECTION = { _G = true, _ENV = true, load = true, io = true }
-- With one of these, a run may leave a way in for any later run.
local HOOKS = { getmetatable = true, rawset = true }
local reach = { may_have_hooks = false }
local is_library_intact = true

-- Call this after any run that may have changed one of the tables that the sandbox provides.
function reach.check_library() is_library_intact = scope.is_pristine() end

-- Adds to `named` those of the variables that a snippet's source names, and returns it. Returns nil
-- if that is not the whole story. `variables` has those from before the run as its keys.
function reach.named_in(code, variables, named)
  local is_known = is_library_intact and not host.has_finalizers
  local names_library = false
  for word in gmatch(code, "[A-Za-z_][A-Za-z0-9_]*") do
    if variables[word] ~= nil then named[word] = true end
    if HOOKS[word] then reach.may_have_hooks = true
    elseif REFLECTION[word] then is_known = false
    elseif type(scope.provided(word)) == "table" then names_library = true end
  end
  if not is_known or reach.may_have_hooks then return nil end
  for name in next, named do
    if setup_values.defines(name) then return nil end
  end
  if names_library then reach.check_library() end
  return is_library_intact and named or nil
end

return reach
