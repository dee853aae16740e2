"""The standard functions that the sandbox replaces do what those of plain Lua do."""

import contextlib

import pytest
from lupa.lua54 import LuaRuntime

from sandbox import Sandbox

# `try` records all that a function returns or raises, with the position in its message.
RECORDER = """
local log, OBJECTS = {}, {table = true, ["function"] = true, thread = true, userdata = true}
local function note(...)
  local parts = table.pack(...)
  for i = 1, parts.n do
    local kind = type(parts[i])
    parts[i] = OBJECTS[kind] and kind or kind .. " " .. tostring(parts[i])
  end
  log[#log + 1] = table.concat(parts, ", ")
end
local function try(...) note(pcall(...)) end
local function numbers(count, modulus)
  local list = {}
  for i = 1, count do list[i] = i * 7919 % (modulus or 10007) end
  return list
end
local function words(count)
  local map = {}
  for i = 1, count do map["key" .. i] = i end
  return map
end
local helpers = {note = note, try = try, numbers = numbers, words = words}
-- Without pcall, lupa would add a traceback to the errors that `load` returns.
assert(pcall(load(code, "=case", "t", setmetatable(helpers, {__index = _G}))))
return table.concat(log, "\\n")
"""


@pytest.fixture
def compare(tmp_path):
    def compare(code):
        plain = LuaRuntime()
        plain.globals().code = code
        with contextlib.chdir(tmp_path):
            expected = plain.execute(RECORDER)
        with Sandbox("lua", files={}) as box:
            result = box.run_sync(RECORDER, inputs={"code": code})
        assert result.error is None
        assert expected
        for ours, theirs in zip(result.value.splitlines(), expected.splitlines(), strict=True):
            assert ours == theirs

    return compare


ODD_VALUES = """
local named = setmetatable({}, {__name = "Point"})
local values = table.pack(nil, false, 2, 1.5, "x", {}, named, math.abs)
local function with_each(call)
  call()
  for i = 1, values.n do
    call(values[i])
    for j = 1, values.n do call(values[i], values[j]) end
  end
end
"""
REPLACED = [
    *("next", "pairs", "table.sort", "pcall", "xpcall", "load", "setmetatable", "math.randomseed"),
    *("coroutine.resume", "coroutine.status", "coroutine.close", "coroutine.wrap"),
    *("os.time", "os.date", "os.remove", "os.rename"),
    *("io.open", "io.lines", "io.input", "io.output", "io.write"),
]
# With these arguments, the result differs from one call to the next.
UNREPEATABLE = {
    "math.randomseed": "select('#', ...) == 0",
    "os.time": "... == nil",
    "os.date": "... == nil and ({...})[2] == nil",
}


@pytest.mark.parametrize("name", REPLACED)
def test_odd_arguments_give_luas_results_and_errors(compare, name):
    compare(f"""{ODD_VALUES}
        if "{name}" == "io.write" then io.output("written") end
        local alias, object = {name}, {{method = {name}}}
        with_each(function(...)
          if {UNREPEATABLE.get(name, "false")} then return end
          collectgarbage() -- closes the files that are left open
          try({name}, ...)
          try(function(...) note({name}(...)) end, ...)
          try(function(...) note(alias(...)) end, ...)
          try(function(...) note(object:method(...)) end, ...)
        end)""")


CASES = {
    "a key that is not in the table": """
        for _, t in ipairs {{}, {a = 1, z = 2}, {1, 2}, {[6] = 1}, words(20), words(99)} do
          for _ = 1, 2 do
            for _, key in ipairs {"m", 5, 0, -1, 0.5, 1.0, 0/0, true, {}, math.maxinteger} do
              try(function() next(t, key) end)
            end
            next(t)
          end
        end""",
    "a float for an integer key": """
        for _, size in ipairs {3, 99} do
          local t = {}
          for i = 1, size do t[i * 10] = i end
          next(t)
          try(next, t, 10.0)
        end""",
    "the greatest and the least integer": """
        local count = 0
        for _ in next, {[math.maxinteger] = 1, [math.mininteger] = 1, [0] = 1, [-5] = 1} do
          count = count + 1
        end
        note(count)""",
    "a loop over what is not a table": """
        try(function() for _ in pairs(nil) do end end)
        try(function() for _ in pairs("text") do end end)
        try(function() for _ in next, 5 do end end)""",
    "the iterator of pairs": """
        note(pairs({}) == next, select("#", pairs({})))
        note(select("#", next({})), select("#", next({a = 1}, "a")), select("#", next({1}, 1)))
        note(pairs({a = 1})({b = 2}))
        local map = {a = 1, z = 2}
        try(pairs(map), map, "m")
        local t, count = {a = 1}, 0
        local iterator = pairs(t)
        t.b = 2
        for _ in iterator, t do count = count + 1 end
        note(count)""",
    "an iterator that is used again after its loop": """
        local first, second = words(5), words(9)
        local iterator = pairs(first)
        for _ in iterator, first do end
        local sum = 0
        for _, outer in pairs(second) do
          for _, inner in iterator, first do sum = sum + outer * inner end
          for _, inner in pairs(second) do sum = sum + 1000 * outer * inner end
        end
        note(sum)
        try(iterator, 5)""",
    "a metatable that is set in the middle of a loop": """
        for _, size in ipairs {3, 99} do
          local t, count = words(size), 0
          for key in pairs(t) do
            for i = 1, size do t["key" .. i] = nil end
            count = count + 1
            setmetatable(t, {__index = error})
          end
          note(count)
        end""",
    "asking whether a key is the last": """
        for _, size in ipairs {1, 20, 99} do
          local t, last_keys = words(size), 0
          next(t) next(t)
          t.z = 1
          for key in pairs(t) do last_keys = last_keys + (next(t, key) and 0 or 1) end
          note(last_keys)
        end""",
    "__pairs": """
        local function with(fn) return setmetatable({1}, {__pairs = fn, __metatable = 1}) end
        try(pairs, with(function() return 1, 2, 3, 4 end))
        try(pairs, with(function() end))
        try(pairs, with(false))
        try(pairs, with(function() error("no", 2) end))
        note(coroutine.wrap(pairs)(with(function() coroutine.yield(7) end)))""",
    "metamethods that a traversal ignores": """
        local trap = {__index = error, __len = error, __eq = error, __lt = error}
        for _, size in ipairs {3, 99} do
          local t, count = words(size), 0
          t[setmetatable({}, trap)], t[setmetatable({}, trap)] = 1, 2
          for key in pairs(t) do
            setmetatable(t, trap)
            count, t[key] = count + 1, nil
            collectgarbage()
          end
          note(count)
        end""",
    "a comparison that is not an order": """
        for _, size in ipairs {1, 3, 4, 100, 129, 400} do
          for _, less in ipairs {
            function() return true end, function(a, b) return a <= b end,
            function(a, b) return a ~= b end, function() end,
          } do
            try(function() table.sort(numbers(size, 13), less) end)
          end
        end""",
    "a length that __len gives": """
        for _, length in ipairs {math.maxinteger, 1 << 31, 1 << 30, -1, 2.5, 2.0, "2", "x", {}} do
          local calls = 0
          local t = setmetatable({2, 1}, {__len = function() calls = calls + 1 return length end})
          try(function() table.sort(t) end)
          note((pcall(table.sort, t, function(a, b) return a < b end)), calls, t[1])
        end""",
    "items that cannot be compared": """
        for _, size in ipairs {5, 300} do
          for _, item in ipairs {"x", {}, true} do
            local list = numbers(size)
            list[3] = item
            try(function() table.sort(list) end)
          end
        end""",
    "sorting through metamethods": """
        for _, size in ipairs {5, 300} do
          local items, class = numbers(size), {__lt = function(a, b) return a[1] < b[1] end}
          for i = 1, size do items[i] = setmetatable({items[i]}, class) end
          local proxy = {__index = items, __newindex = items, __len = function() return size end}
          try(table.sort, setmetatable({}, proxy))
          for i = 1, size do note(items[i][1]) end
        end""",
    "a comparison that fails or yields": """
        for _, size in ipairs {5, 300} do
          try(function() table.sort(numbers(size), function() error("no") end) end)
          try(function() table.sort(numbers(size), function() error("no", 0) end) end)
          try(function() table.sort(numbers(size), function() error({}) end) end)
          try(function() table.sort(numbers(size), setmetatable({}, {__call = print})) end)
          try(coroutine.wrap(function() table.sort(numbers(size), coroutine.yield) end))
        end""",
    "pcall and xpcall": """
        try(error) try(error, nil) try(error, "x", 0) try(function() error("x", 2) end)
        note(xpcall(error, function(...) return select("#", ...), 2 end, {}))
        note(xpcall(function(...) return ... end, print, 1, nil, nil))
        note(pcall(setmetatable({}, {__call = function(_, x) return x end}), 4))
        note(coroutine.wrap(function() pcall(coroutine.yield, 1) end)())""",
    "a protected metatable": """
        try(function() setmetatable(setmetatable({}, {__metatable = 1}), {}) end)
        try(function() note(setmetatable({}, nil, 3)) end)""",
    "load": """
        note(load(function() return {} end))
        note(load(function() error("no") end))
        note(load("return 1", "c", "b\\0t"))
        try(function() load("return 1", {}, {}) end)
        try(function() load(nil, nil, {}) end)
        try(load("return x", "c", "t", nil))""",
    "coroutines": """
        try(function() coroutine.close(coroutine.running()) end)
        local outer
        outer = coroutine.create(function()
          note(coroutine.resume(outer))
          coroutine.wrap(function()
            note(coroutine.status(outer))
            try(function() coroutine.close(outer) end)
          end)()
          local _ <close> = setmetatable({}, {__close = function() error("closing") end})
          coroutine.yield(nil, nil)
        end)
        note(coroutine.resume(outer)) note(coroutine.close(outer)) note(coroutine.resume(outer))
        for _, problem in ipairs {"text", 7, {}} do
          local wrapped = coroutine.wrap(function() error(problem) end)
          try(function() wrapped() end) try(function() wrapped() end) try(wrapped)
        end""",
    "print": """
        try(function() print(setmetatable({}, {__tostring = function() return {} end})) end)
        try(function() print(setmetatable({}, {__tostring = function() error("no") end})) end)
        try(function() print(setmetatable({}, {__tostring = 5})) end)""",
    "dates": """
        try(function() os.time {year = 2000} end)
        try(function() os.time {year = 2000, month = 1.5, day = 1} end)
        try(function() os.time(setmetatable({}, {__index = function() error("no") end})) end)
        try(function() os.date("%Q") end)
        try(function() os.date("!%c", 1 << 60) end)
        note(os.date("!%F", "86400"))""",
    "files": """
        local file = io.open("a", "w")
        note(file:write(1.0, " ", 2, " ", 1e100))
        try(function() file:write("x", {}) end)
        try(function() file.write("x") end)
        try(function() file.write() end)
        try(function() io.stdout:write("", nil) end)
        try(function() io.write("", {}) end)
        note(io.write() == io.stdout, io.stderr:write() == io.stderr)
        io.output(file):close()
        try(function() file:write("x") end)
        try(function() io.write("x") end)
        try(function() io.open("a", "q") end)
        try(function() io.lines("missing") end)
        try(function() io.lines("a", "q")() end)
        for line in io.lines("a") do note(line) end""",
    "require": """
        for _, name in ipairs {"_G", "coroutine", "io", "math", "os", "string", "table", "utf8"} do
          note(require(name) == _G[name], select("#", require(name)))
        end
        try(function() require() end)
        try(function() require {} end)
        try(require, nil)
        for _, name in ipairs {"missing", 5} do
          note(select(2, pcall(function() require(name) end)):match(".- not found"))
        end""",
}


@pytest.mark.parametrize("case", CASES)
def test_the_sandbox_agrees_with_plain_lua_on(compare, case):
    compare(CASES[case])


async def test_a_number_is_written_to_the_output_as_it_is_to_a_file():
    code = "io.write(1.0, 2, 0.1); io.open('a', 'w'):write(1.0, 2, 0.1):close()\n"
    async with Sandbox("lua", files={}) as box:
        result = await box.run(code + "return io.open('a'):read('a')")
    assert result.output == result.value


async def test_an_error_in_a_comparison_is_reported_at_its_own_line(lua):
    result = await lua.run("local function less()\n  error({})\nend\ntable.sort({1, 2}, less)")
    assert result.error.line == 2


async def test_a_seed_that_was_refused_does_not_fix_the_random_numbers(lua):
    await lua.run("pcall(math.randomseed, 'x')")
    state = await lua.dump()
    draws = set()
    for _ in range(2):
        async with Sandbox("lua", state=state) as box:
            draws.add((await box.run("math.random(0)")).value)
    assert len(draws) == 2


@pytest.mark.parametrize(
    "loop",
    [
        "for k, v in pairs(t) do t[k] = nil t[-v], t[k .. 'x'] = v, v end",
        "for k, v in next, t do t[k] = nil t[-v], t[k .. 'x'] = v, v end",
        "for k, v in pairs(t) do t[k] = nil t[-v], t['a' .. k] = v, v for _ in pairs(t) do end end",
    ],
)
async def test_replacing_keys_in_a_loop_does_not_fail_by_the_luck_of_the_hash_seed(lua, loop):
    result = await lua.run(f"""
        for size = 1, 60 do
          local t = {{}}
          for i = 1, size do t["key" .. i] = i end
          {loop}
          for i = 1, size do assert(t[-i] == i and not t["key" .. i]) end
        end""")
    assert result.error is None


async def test_a_traversal_that_is_kept_in_variables_outlives_its_guest(lua):
    await lua.run("step, t = next, {a = 1, b = 2}; key = step(t)")
    async with Sandbox("lua", state=await lua.dump()) as box:
        result = await box.run("step(t, key)")
    assert (result.lost, result.value) == ([], ["b", 2])


async def test_require_gives_a_library_whatever_became_of_its_global(lua):
    result = await lua.run("local own = json; json = nil; return require 'json' == own")
    assert result.value is True


@pytest.mark.parametrize("name", ["debug", "package", "io", "cjson"])
async def test_require_gives_nothing_that_is_withheld(lua, name):
    code = f"local text = require 'string'\nlocal other = require '{name}'"
    error = (await lua.run(code)).error
    assert (error.kind, error.line) == ("refused", 2)
    assert f"module '{name}' not found. There are no modules to load" in error.message
    assert [(each.kind, each.line) for each in await lua.check(code)] == [("refused", 2)]


async def test_a_module_hides_the_library_of_its_name():
    async with Sandbox("lua", modules={"json": "return {own = true}"}) as box:
        assert (await box.run("kept = require 'json' return kept.own")).value is True
        assert "The modules are json." in (await box.run("require 'x'")).error.message
        assert "The modules are json." in (await box.check("require 'x'"))[0].message


async def test_a_module_that_requires_the_globals_is_saved_by_value():
    modules = {"m": "return {seen = require('_G').setting}"}
    async with Sandbox("lua", modules=modules) as box:
        await box.run("setting = 1; m = require 'm'; setting = 2")
        state = await box.dump()
    async with Sandbox("lua", state=state, modules=modules) as box:
        assert (await box.run("m.seen")).value == 1
