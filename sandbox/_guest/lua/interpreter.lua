-- Runs Lua snippets in one table of globals, which is kept from run to run.
--
-- `python` is the only Python object in this Lua state, and no snippet can reach it. Everything
-- else that passes between the two languages is a string, a number or a boolean.
local python, module, bounds, prelude, has_folder = ...

local gmatch, match, sub = string.gmatch, string.match, string.sub
local pack, unpack = table.pack, table.unpack
local metatable_of = debug.getmetatable
local collectgarbage, error, load, next, pcall, rawequal, rawget, rawset, tostring, type, xpcall =
  collectgarbage, error, load, next, pcall, rawequal, rawget, rawset, tostring, type, xpcall

local NO_MEMORY = "not enough memory"
local NO_INPUTS = "\x90"
local FIRST_COLLECTION_KB = 256
-- The requests whose answers depend on nothing but their arguments, or on the guest itself.
local REPEATABLE = {
  print = true, show = true, to_json = true, from_json = true, replace_surrogates = true,
  random_state = true,
}
local host = {
  HALT = {}, halted = false, has_own_seed = false, has_finalizers = false, is_restoring = false,
  -- How many requests have been made that are not repeatable.
  effects = 0,
  -- How many times snippets have called `setmetatable`.
  metatables_set = 0,
}

local function answered(ok, status, ...)
  -- The error is replaced because it would be a Python object, which no snippet may see. The call
  -- can only fail by running out of memory.
  if not ok then error(NO_MEMORY, 0) end
  if status == "halt" then
    host.halted = true
    error(host.HALT)
  end
  if status == "error" then error((...), 0) end
  return ...
end

function host.ask(request, ...)
  -- A restore loads modules again, and what they did the first time must not be done twice.
  if host.is_restoring and request == "print" then return end
  if not REPEATABLE[request] then
    if host.is_restoring then error("the host cannot be called during a restore", 0) end
    host.effects = host.effects + 1
  end
  return answered(pcall(python, request, ...))
end

-- Maps each host function and namespace to its name.
local host_names = {}
local keys = module.library.keys(host_names)
local values = module.values(bounds, host, host_names, keys, module.shapes)
local errors = module.library.errors()
local globals, show = module.library.globals(values, host, errors)
local traversal = module.library.traversal(globals, host, keys, errors, module.shapes)
module.library.sorting(errors)
local files = has_folder and module.library.files(globals, host, errors)
local tasks = module.library.tasks(globals, host, errors, values.null)

local function call_host(name, ...)
  local args = pack(...)
  return values.decode(tasks.call(name, values.encode(args, args.n)))
end

function globals.show(...) call_host(bounds.SHOW, ...) end
function globals.last_calls() return call_host(bounds.LAST_CALLS) end

local adapters = {}
if prelude then
  adapters = prelude {
    call_host = call_host,
    null = values.null,
    show = show,
    -- A table with this metatable is sent to the host as a list of `length` items, and gets its
    -- metatable back when it is restored from a snapshot.
    add_kind = function(name, metatable, length)
      values.kinds[metatable] = { name = name, length = length }
    end,
  }
end

local originals = module.saving.originals(keys, traversal, tasks.resumed)
local scope = module.saving.scope(globals, originals)
for metatable, kind in next, values.kinds do scope.add_library("kind " .. kind.name, metatable) end
if files then scope.add_library("file", files.methods) end
local folder_modules = files and module.library.folder_modules(globals, host, originals, scope)
local modules = module.library.modules(globals, host, errors, originals, folder_modules)
scope.add_built_in("require", modules.require)
local lost_names = module.saving.lost_names(globals, host, originals, modules)
local compile_loop = module.saving.rows(values.maps, originals, traversal)
local writer = module.saving.writer(
  host, values.maps, originals, traversal, modules, keys, module.shapes, compile_loop)
local reader = module.saving.reader(host, values.maps, originals, traversal, modules)
local interpreter = {
  reseed = host.reseed,
  add_module = modules.add,
  stop_at = lost_names.add,
  stop_nowhere = lost_names.clear,
  snapshot = module.saving.snapshot(
    globals, host, scope, originals, modules, files, writer, reader),
  format_2 = module.saving.format_2(globals, host, values, keys, scope, originals),
}

function interpreter.after_fork()
  -- The first garbage collection copies every page that is shared with the fork server. Postpone
  -- it, so that a small snippet finishes without one.
  collectgarbage("step", -FIRST_COLLECTION_KB)
end

function interpreter.withdraw(name)
  scope.withdraw(name)
  originals.remove_name("host " .. name)
end

function interpreter.add_namespace(name, usage)
  local namespace = setmetatable({}, {
    __tostring = function() return name end,
    __call = function() error(name .. " is not a function. " .. usage, 0) end,
  })
  values.names[namespace] = name
  originals.share("host " .. name, namespace)
  scope.add_library("getmetatable(" .. name .. ")", metatable_of(namespace))
  scope.provide(globals, name, namespace)
end

function interpreter.add_function(name, adapter)
  local function call(...) return call_host(name, ...) end
  if adapter then call = adapters[adapter](call) end
  local prefix, member = match(name, "^(.+)%.(.+)$")
  local namespace = prefix and scope.provided(prefix)
  -- Orders:find(1) means the same as Orders.find(1).
  local function method(...)
    if rawequal((...), namespace) then return call(select(2, ...)) end
    return call(...)
  end
  local provided = namespace and method or call
  values.names[provided] = name
  originals.add_name("host " .. name, provided)
  scope.provide(namespace or globals, member or name, provided)
end

-- A to-be-closed variable rules out tail calls, which would take the snippet off the stack.
local NO_TAIL_CALLS = "local __no_tail_calls <close> = nil; "

local function compile(code, chunk_name)
  local function try(text)
    -- Without pcall, lupa would add our own stack to the error for code that is nested too deeply.
    return select(2, pcall(load, NO_TAIL_CALLS .. text, chunk_name, "t", globals))
  end
  local chunk = try("return " .. code)
  if chunk then return chunk end
  local statements, problem = try(code)
  if statements then return statements end
  -- The last line may be a bare expression.
  local stop = match(code, "^.*()%S")
  local start = stop and match(sub(code, 1, stop), "^.*\n()")
  return start and try(sub(code, 1, start - 1) .. "return " .. sub(code, start)), problem
end

local function describe(problem)
  local metatable = metatable_of(problem)
  if type(problem) == "table" and not metatable
    and type(rawget(problem, "message")) == "string" then
    return problem.message
  end
  local ok, text = pcall(show, problem)
  return ok and text or "an error that cannot be shown"
end

local function with_stack(problem)
  local stack = {}
  for _, info in next, errors.stack_of(problem) do
    local source = info.source
    if match(source, "^=snippet%d+$") or source == "=setup" or match(source, "^=module ")
      or match(source, "^=file ") then
      local name = info.what == "main" and "" or info.name or "a function"
      stack[#stack + 1] = { info.currentline, name, sub(source, 2) }
    end
  end
  return { problem, stack }
end

-- Returns a variable, packed with no text in place of anything, or else the names of them all.
local function read_variable(arguments)
  local name, variables = values.decode(arguments)[1][1], scope.variables()
  host.before_read(globals, name)
  if name then return values.encode(variables[name], nil, false, true) end
  local names = {}
  for each in next, variables do names[#names + 1] = each end
  return values.encode(names)
end

local function execute(chunk)
  local results = pack(chunk())
  if results.n > 1 then return values.encode(results, results.n, true) end
  return values.encode(results[1], nil, true)
end

local function assign(inputs)
  if inputs == NO_INPUTS then return end
  for _, input in next, values.decode(inputs) do
    local name, value = input[1], input[2]
    if rawequal(value, values.null) then value = nil end
    rawset(globals, name, value)
  end
end

-- Returns what a dotted name leads to, starting from a variable or else from a module.
local function find(name)
  local first = match(name, "^[^.]+")
  host.before_read(globals, first)
  local found, rest = scope.variables()[first], sub(name, #first + 1)
  if found == nil then
    local prefix = name
    repeat prefix = match(prefix, "^(.*)%.") until not prefix or modules.has(prefix)
    if prefix then found, rest = modules.require(prefix), sub(name, #prefix + 1) end
  end
  for field in gmatch(rest, "[^.]+") do
    if type(found) ~= "table" then return nil end
    found = found[field]
  end
  return found
end

-- Returns a chunk that calls a function with packed arguments.
local function calling(name, packed)
  return function()
    local target = find(name)
    if target == nil then error(bounds.NO_FUNCTION .. name, 0) end
    local metatable = metatable_of(target)
    if type(target) ~= "function" and not (metatable and rawget(metatable, "__call")) then
      error("'" .. name .. "' is not a function: its type is " .. type(target), 0)
    end
    local args, keywords = unpack(values.decode(packed))
    local count = #args
    for i = 1, count do
      if rawequal(args[i], values.null) then args[i] = nil end
    end
    -- A map whose only fields are null looks empty, but is marked with those fields.
    if next(keywords) ~= nil or values.maps[keywords] ~= true then
      count = count + 1
      args[count] = keywords
    end
    return target(unpack(args, 1, count))
  end
end

local function run(subject, problem, work)
  if not subject then return "syntax", problem end
  local ok, result = xpcall(work or execute, with_stack, subject)
  if host.halted then return "ok", values.encode(nil) end
  if ok then return "ok", result end
  if type(result) ~= "table" then result = { result, {} } end
  return "runtime", describe(result[1]), values.encode(result[2])
end

-- Returns the names of the variables that were set, and a status. After those comes the packed
-- value, or else the error's message and, if it has one, its packed stack.
-- `subject` is a chunk to execute, unless `work` is another function to give it to. `code` is
-- its text, or the name of the function that it calls.
local function run_with(code, inputs, subject, syntax_error, work)
  host.halted = false
  errors.begin_run()
  local assigned_inputs, problem = pcall(assign, inputs)
  if not assigned_inputs then return "", "runtime", problem, nil end
  local before = scope.identities()
  if host.has_finalizers then collectgarbage("restart") end
  local status, details, stack = run(subject, syntax_error, work)
  -- A collection between runs could call a snippet's __gc, which would run with no deadline.
  if host.has_finalizers then collectgarbage("stop") end
  traversal.end_run()
  local unwritten = files and files.flush()
  if unwritten and status == "ok" then status, details = "runtime", unwritten end
  if folder_modules then folder_modules.end_run(code) end
  local assigned = {}
  for name, identity in next, scope.identities() do
    if before[name] ~= identity then assigned[name] = true end
  end
  return scope.joined(assigned), status, details, stack
end

function interpreter.run(code, inputs, number)
  return run_with(code, inputs, compile(code, "=snippet" .. number))
end

function interpreter.call(name, arguments, inputs)
  if name == bounds.READ_VARIABLE then
    return run_with("", inputs, arguments, nil, read_variable)
  end
  return run_with(name, inputs, calling(name, arguments))
end

-- Returns why `require` would fail for a name, unless a snippet or the host has replaced it.
function interpreter.check_require(name)
  return rawequal(rawget(globals, "require"), modules.require) and modules.refusal(name) or nil
end

function interpreter.set_up(code)
  local chunk, problem = compile(code, "=setup")
  modules.is_in_setup = true
  local _, status, details, stack =
    run_with(code, NO_INPUTS, chunk and function() chunk() end, problem)
  modules.is_in_setup = false
  originals.record(modules.require, modules.loaded)
  originals.record_setup()
  return status, details, stack
end

-- Returns the bytecode of a snippet, or else false and its syntax error.
function interpreter.compile(code)
  local chunk, problem = compile(code, "=snippet0")
  return chunk and host.dump(chunk) or false, problem or false
end

for name, each in next, module.checking.state(globals, host, values, scope) do
  interpreter[name] = each
end

-- Returns the names to suggest for a misspelt one: globals, and the fields of the provided tables.
function interpreter.names()
  local names = {}
  for name, value in next, globals do
    if type(name) == "string" and name ~= "_G" then
      names[name] = true
      if type(value) == "table" and scope.provided(name) then
        for field in next, value do names[name .. "." .. tostring(field)] = true end
      end
    end
  end
  return (scope.joined(names))
end

return interpreter
