-- `require` for the Lua files of the working folder.
--
-- Unlike Lua, it forgets a module whose file has changed, along with the modules that require it.
-- A snapshot has these modules by value, so a new guest runs no file again.
local globals, host, originals, scope = ...

local concat, open, getinfo, metatable_of = table.concat, io.open, debug.getinfo, debug.getmetatable
local find, gmatch, gsub, sub = string.find, string.gmatch, string.gsub, string.sub
local error, load, next, pcall, rawget, rawset, select, setmetatable, type =
  error, load, next, pcall, rawget, rawset, select, setmetatable, type
local read, close = io.stdin.read, io.stdin.close
local is_outside = host.is_outside

-- Lua cuts a longer chunk name short in its messages.
local LONGEST_PATH = 50
local LEVELS_SEARCHED, ITEMS_SEARCHED = 2, 30
local package, loaded = globals.package, globals.package.loaded
-- Each loaded module's `path` and `source`, and the set of the names that it `requires`.
local records = {}
local loading, reported = {}, {}
-- Maps what an earlier version of a file has made to that file's path.
local outdated = setmetatable({}, { __mode = "k" })
local folder_modules = {}
originals.share("package.loaded", loaded)
originals.share("required files", records)

local function source_in(path)
  local file = not is_outside(path) and not find(path, "\0", 1, true) and open(path, "rb")
  if not file then return nil end
  local source = read(file, "a")
  close(file)
  return source
end

-- Returns the path and the source of a module, or else nil and the paths that were tried.
local function search(name)
  local tried, stem = {}, gsub(gsub(name, "^%./", ""), "%.", "/")
  local templates = rawget(package, "path")
  for template in gmatch(type(templates) == "string" and templates or "", "[^;]+") do
    local path = gsub(gsub(template, "%?", function() return stem end), "^%./", "")
    local source = source_in(path)
    if source then return path, source end
    tried[#tried + 1] = path
  end
  return nil, tried
end

local function chunk_name(path)
  if #path <= LONGEST_PATH then return "=file " .. path end
  return "=file ..." .. sub(path, -LONGEST_PATH)
end

local function has_identity(value) return type(value) == "table" or type(value) == "function" end

local function forget(name)
  local record, value = records[name], rawget(loaded, name)
  if not record then return end
  records[name] = nil
  rawset(loaded, name, nil)
  local function mark(object)
    if has_identity(object) and not originals.parent_of[object] then
      outdated[object] = record.path
    end
  end
  mark(value)
  for _, field in next, type(value) == "table" and value or {} do mark(field) end
  for _, variable in next, scope.variables() do
    local source = type(variable) == "function" and getinfo(variable, "S").source
    if source == chunk_name(record.path) then mark(variable) end
  end
  for other, each in next, records do
    if each.requires[name] then forget(other) end
  end
end

local function forget_changed()
  if loading[1] then return end
  for name, record in next, records do
    if source_in(record.path) ~= record.source then forget(name) end
  end
end

local Loading = {
  __close = function(record)
    local kept = {}
    for _, each in next, loading do
      if each ~= record then kept[#kept + 1] = each end
    end
    loading = kept
  end,
}

local function run(name, path, source)
  for _, each in next, loading do
    if each.name == name then
      error("module '" .. name .. "' is required while it is still loading", 0)
    end
  end
  local text = gsub(gsub(source, "^\xef\xbb\xbf", ""), "^#", "--")
  -- Without pcall, the message handler of an enclosing xpcall would rewrite the error's message.
  local chunk, problem = select(2, pcall(load, text, chunk_name(path), "t", globals))
  if not chunk then error(problem, 0) end
  local entry <close> = setmetatable({ name = name, requires = {} }, Loading)
  loading[#loading + 1] = entry
  local value = chunk(name, path)
  if value == nil then value = rawget(loaded, name) end
  if value == nil then value = true end
  rawset(loaded, name, value)
  records[name] = { path = path, source = source, requires = entry.requires }
  -- A module may give a table that outlasts it, such as a global.
  outdated[value] = nil
  for _, field in next, type(value) == "table" and value or {} do
    if has_identity(field) then outdated[field] = nil end
  end
end

-- Returns why there is no file for `name`, or nil if there is one.
function folder_modules.refusal(name)
  if rawget(loaded, name) then return nil end
  local path, tried = search(name)
  if path then return nil end
  local hint = tried[1] and host.ask("missing_file", tried[1]) or ""
  return "There is no file " .. (tried[1] and concat(tried, " or ") or "in package.path") .. "."
    .. (hint ~= "" and " " .. hint or "")
end

function folder_modules.require(name)
  host.before_read(loaded, name)
  forget_changed()
  if loading[1] then loading[#loading].requires[name] = true end
  if not rawget(loaded, name) then
    forget(name)
    local path, source = search(name)
    if not path then return nil end
    run(name, path, source)
  end
  return rawget(loaded, name)
end

local function outdated_path(value, levels)
  if outdated[value] or type(value) ~= "table" then return outdated[value] end
  local path = outdated[metatable_of(value) or false]
  if path or levels == 0 then return path end
  -- Lua's own order differs between guests, so a large table is searched only as a list.
  local items, count = {}, 0
  for _, item in next, value do
    count = count + 1
    if count > ITEMS_SEARCHED then
      for i = 1, ITEMS_SEARCHED do items[i] = rawget(value, i) end
      break
    end
    items[count] = item
  end
  for _, item in next, items do
    local found = outdated_path(item, levels - 1)
    if found and not (path and path < found) then path = found end
  end
  return path
end

-- Tells of the variables that have just become outdated, and of any that `code` names.
function folder_modules.end_run(code)
  loading = {}
  forget_changed()
  if next(outdated) == nil then return end
  local due, now = {}, {}
  for name, value in next, scope.variables() do
    local path = outdated_path(value, LEVELS_SEARCHED)
    now[name] = path
    if path and (not reported[name] or find(name, "^[%w_]+$")
      and find(code, "%f[%w_]" .. name .. "%f[^%w_]")) then
      due[#due + 1] = name .. "\0" .. path
    end
  end
  reported = now
  if due[1] then host.ask("note_outdated", concat(due, "\0")) end
end

return folder_modules
