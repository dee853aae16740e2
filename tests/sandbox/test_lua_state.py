"""A Lua sandbox's state comes back exactly in a new guest, or its loss is named."""

import pytest

from sandbox import Sandbox
from tests.processes import SPIN

SETUP = """
RATE, seen, LIST, TABLE = 2, {}, {1, 2, 3, 4, 5}, {{id = 1, tags = {"a"}}, {id = 2}}
local count = 0
function next_id() count = count + 1 return count end
function last_id() return count end
function skipper() return function() count = count + 10 end end
function string.shout(text) return text:upper() end
Base = {}
Base.__index = Base
function Base.new() return setmetatable({}, Base) end
ticket = coroutine.wrap(function() for i = 1, 9 do coroutine.yield(i) end end)
early = require "early"
private = setmetatable({}, {__mode = "k"})
"""
MODULES = {
    "early": "return {value = 1}",
    "tax": """print "loading"
        local tax, calls = {rates = {1, 2}}, 0
        function tax.on(n) calls = calls + 1 return n + calls end
        return tax""",
    "shop": "local tax = require 'tax' return {tax = tax}",
    "registers": "table.insert(require('tax').rates, 9)",
    "sets_a_global": "loads = (loads or 0) + 1",
    "reads_a_global": "local copy = setting return function() return copy end",
    "draws": "return {math.random(1 << 60)}",
}
FUNCTIONS = {"get": lambda: 21, "Orders": {"find": lambda: "found"}}
HOST_CODE = {"setup": SETUP, "modules": MODULES, "functions": FUNCTIONS}


async def value_of(box, code):
    result = await box.run(code)
    assert result.error is None
    return result.value


async def kill(box):
    """Replace the guest, and return the names that were lost."""
    result = await box.run(SPIN["lua"], timeout=0.02)
    assert result.error.kind == "timeout"
    return result.lost


async def dump_after(*snippets, **options):
    async with Sandbox("lua", **options) as box:
        for code in snippets:
            await value_of(box, code)
        return await box.dump()


async def run_on(state, code, **options):
    async with Sandbox("lua", state=state, **options) as box:
        result = await box.run(code)
    assert result.error is None
    return result


# Each has some snippets, and the value of the last.
PROGRAMS = {
    "aliases and cycles": (
        ["a = {1} b = {a, a} a.b = b", "a[1] = 2", "b[1] == b[2], b[1][1], a.b == b"],
        [True, 2, True],
    ),
    "numbers": (
        [
            "t = {1.0, -0.0, 0/0, math.mininteger, [1.5] = 1, [true] = false} x = 2.0",
            "math.type(t[1]), 1 / t[2] < 0, t[3] ~= t[3], t[4], t[1.5], t[true], math.type(x)",
        ],
        ["float", True, True, -(2**63), 1, False, "float"],
    ),
    "long strings": (
        ["a = ('ab'):rep(1e5) b = {a, a .. 'c', ('d'):rep(50)}", "b[1] == a, #b[2], b[3]"],
        [True, 200_001, "d" * 50],
    ),
    "a long linked list": (
        [
            "for i = 1, 100000 do head = {value = i, next = head} end",
            "local sum, node = 0, head\n"
            "while node do sum, node = sum + node.value, node.next end return sum",
        ],
        5_000_050_000,
    ),
    "rows that are nearly alike": (
        [
            """rows = {} for i = 1, 900 do rows[i] = {id = i, a = {}, b = {}} end
            rows[100].id, rows[200].more, rows[300].a = 1.0, true, rows[300].b
            rows[400].a = rows[1].a setmetatable(rows[500], {}) rows[600].id = ('x'):rep(300)""",
            """math.type(rows[100].id), rows[200].more, rows[300].a == rows[300].b,
            rows[400].a == rows[1].a, getmetatable(rows[500]), #rows[600].id, rows[900].id""",
        ],
        ["float", True, True, True, [], 300, 900],
    ),
    "rows whose booleans vary": (
        [
            """rows = {}
            for i = 1, 900 do rows[i] = {a = 1, b = i % 3 == 0, c = i, d = i % 7 == 0, e = ''} end
            rows[500].b, rows[700].d = 0, 'F'""",
            """local wrong = {}
            for i, row in ipairs(rows) do
              if row.b ~= (i % 3 == 0) or row.c ~= i or row.d ~= (i % 7 == 0) then
                wrong[#wrong + 1] = {i, row.b, row.d}
              end
            end
            return wrong""",
        ],
        [[500, 0, False], [700, False, "F"]],
    ),
    "lengths with holes": (
        [
            "a, b, c = {10, nil, 30}, {nil, 2, nil, 4, x = 1}, table.pack(1, nil, nil, 4)\n"
            "d = {1} d[3] = 3 e = {1, 2, 3}",
            "e[2] = nil",
            "#a, #b, #c, #d, #e",
        ],
        [3, 4, 4, 1, 3],
    ),
    "null fields": (
        [
            """t = json.decode('[{"a": null, "b": 1}, {"b": 2}, {}, [null]]')""",
            "t[2].b = nil",
            "t, t[4][1] == json.null",
        ],
        [[{"a": None, "b": 1}, {}, {}, [None]], True],
    ),
    "shared upvalues": (
        [
            "local n = 0 function add() n = n + 1 end function read() return n end",
            "add()",
            "add() return read()",
        ],
        2,
    ),
    "separate upvalues": (
        [
            "fs = {} for i = 1, 2 do fs[i] = function() i = i + 1 return i end end",
            "fs[1]()",
            "fs[1](), fs[2]()",
        ],
        [3, 3],
    ),
    "a recursive local": (
        ["local function f(n) return n < 2 and 1 or n * f(n - 1) end fact = f", "fact(5)"],
        120,
    ),
    "another environment": (
        ["env = {y = 1} f = load('y = y + 1', 'f', 't', env)", "f() return env.y, y"],
        [2, None],
    ),
    "classes": (
        [
            "A = {} A.__index = A function A:get() return self.x end\n"
            "B = setmetatable({__add = function(a, b) return a.x + b.x end}, A) B.__index = B\n"
            "b = setmetatable({x = 3}, B) locked = setmetatable({}, {__metatable = 'no'})",
            "function A:twice() return 2 * self.x end",
            "b:get(), b:twice(), b + b, getmetatable(b) == B, getmetatable(locked)",
        ],
        [3, 6, 6, True, "no"],
    ),
    "a weak table": (
        [
            "a, b = {}, {} weak = setmetatable({a, b}, {__mode = 'v'})",
            "b = nil collectgarbage() return weak[1] == a, weak[2]",
        ],
        [True, None],
    ),
    "finalizers and their order": (
        [
            """log, late = {}, {} unmarked = setmetatable({}, late)
            function late.__gc() log[#log + 1] = 0 end
            for i, name in ipairs {'c', 'a', 'b'} do
              _G[name] = setmetatable({}, {__gc = function() log[#log + 1] = i end})
            end""",
            "a, b, c, unmarked = nil collectgarbage() return log",
        ],
        [3, 2, 1],
    ),
    "the library's functions and tables": (
        [
            "local format = string.format function f() return format('%d', 1) end\n"
            "p, s, G, step = print, string, _G, ipairs {}",
            "f(), p == print, s == string, G == _G, step == ipairs {}",
        ],
        ["1", True, True, True, True],
    ),
    "the host's functions": (
        ["t = {get, Orders, Orders.find}", "t[1](), t[2] == Orders, t[3]()"],
        [21, True, "found"],
    ),
    "changes to the library": (
        [
            "function string.trim(s) return s:match '%S+' end math.pi = 3 table.insert = nil\n"
            "getmetatable('').__mod = string.format print = nil Orders.limit = 5",
            "(' a '):trim(), math.pi, table.insert, '%d!' % 3, print, Orders.limit",
        ],
        ["a", 3, None, "3!", None, 5],
    ),
    "changes to the table of globals": (
        [
            "_G[1], _G[true] = 5, 6 setmetatable(_G, {__index = function(_, k) return k end})",
            "_G[1], _G[true], unknown",
        ],
        [5, 6, "unknown"],
    ),
    "the order of keys that are objects": (
        [
            """set = {} for i = 1, 50 do set[{{i}}] = true end
            function order() local s = '' for k in pairs(set) do s = s .. k[1][1] end return s end
            first = order()""",
            "first == order()",
        ],
        True,
    ),
    "the order of keys that came late": (
        [
            """map = {} for i = 1, 50 do map['k' .. i] = i end next(map) next(map) map.a = 1
            function order() local s = '' for k in pairs(map) do s = s .. k end return s end
            first = order()""",
            "first == order()",
        ],
        True,
    ),
    "a part of the setup's": (
        ["row = TABLE[1]", "row.tags[2] = 'b'", "row == TABLE[1], TABLE[1].tags"],
        [True, ["a", "b"]],
    ),
    "an upvalue of the setup's": (
        ["next_id() skip = skipper()", "skip() next_id = nil", "last_id(), next_id"],
        [11, None],
    ),
    "a class of the setup's": (
        ["o = Base.new() function Base:hello() return 1 end", "o:hello(), getmetatable(o) == Base"],
        [1, True],
    ),
    "a list of the setup's": (["table.remove(LIST, 1)", "LIST[2] = nil", "#LIST, LIST[4]"], [4, 5]),
    "deleted names of the setup's": (
        ["RATE, string.shout = nil", "RATE, string.shout"],
        [None, None],
    ),
    "a module's state": (
        [
            "tax = require 'tax' tax.on(0) early.value = 2",
            "shop = require 'shop'",
            "shop.tax.on(0), shop.tax == tax, require('early').value",
        ],
        [2, True, 2],
    ),
    "a module that changes another": (
        ["require 'registers'", "require 'registers' return require('tax').rates"],
        [1, 2, 9],
    ),
    "a module that sets a global": (
        ["require 'sets_a_global'", "require 'sets_a_global' return loads"],
        1,
    ),
    "a module that reads a global": (
        ["setting = 1 require 'reads_a_global' setting = 2", "require('reads_a_global')()"],
        1,
    ),
    "a module that draws a number": (
        ["drawn = require('draws')[1]", "require('draws')[1] == drawn"],
        True,
    ),
}


@pytest.mark.parametrize(("snippets", "expected"), PROGRAMS.values(), ids=PROGRAMS)
async def test_a_program_gives_the_same_with_a_new_guest_for_each_snippet(snippets, expected):
    state = None
    for code in snippets:
        async with Sandbox("lua", state=state, **HOST_CODE) as box:
            result = await box.run(code)
            state = await box.dump()
        assert (result.error, result.lost) == (None, [])
    assert result.value == expected


async def test_a_restored_function_reports_the_line_of_its_error(lua):
    await value_of(lua, "function f()\n\n  error('no')\nend")
    before = await value_of(lua, "select(2, pcall(f))")
    assert await kill(lua) == []
    assert await value_of(lua, "select(2, pcall(f))") == before == "snippet1:3: no"


async def test_a_seeded_generator_keeps_its_sequence(lua):
    draw = "math.random(1 << 60)"
    expected = await value_of(lua, f"math.randomseed(7) return {draw}, {draw}, {draw}")
    drawn = [await value_of(lua, f"math.randomseed(7) return {draw}")]
    for _ in range(2):
        await kill(lua)
        drawn.append(await value_of(lua, draw))
    assert drawn == expected


async def test_sandboxes_from_one_dump_draw_different_numbers_if_none_was_seeded():
    state = await dump_after("x = math.random()")
    first, second = [await run_on(state, "math.random(1 << 60)") for _ in range(2)]
    assert first.value != second.value


@pytest.mark.parametrize(
    "value",
    [
        "coroutine.create(print)",
        "coroutine.wrap(print)",
        "('a'):gmatch('a')",
        "io.open('f', 'w')",
        "io.lines('given')",
    ],
)
async def test_what_cannot_be_saved_is_named_with_all_that_holds_it(value):
    async with Sandbox("lua", files={"given": b"a"}) as box:
        await value_of(
            box,
            f"""local v = {value}
            shared = {{1}} a_holder = {{shared, v}} direct = v z_other = {{shared}}
            function closure() return v end
            string.held = v""",
        )
        assert await kill(box) == ["a_holder", "closure", "direct", "string.held"]
        assert await value_of(box, "z_other[1] == shared, shared, a_holder") == [True, [1], None]


async def test_a_changed_default_output_is_named():
    async with Sandbox("lua", files={}) as box:
        await value_of(box, "io.output('log') return")
        assert await kill(box) == ["io.output"]


async def test_a_finalizer_that_had_yet_to_run_is_named(lua):
    await value_of(lua, "collectgarbage() setmetatable({}, {__gc = print}) return")
    assert await kill(lua) == ["__gc"]


@pytest.mark.parametrize(
    ("code", "lost"),
    [
        ("ticket()", ["ticket"]),
        ("seen[1] = coroutine.create(print) holder = {seen}", ["holder", "seen"]),
        ("rates = require('tax').rates rates[1] = coroutine.create(print)", ["rates", "tax"]),
    ],
)
async def test_a_change_to_the_hosts_code_that_cannot_be_saved_is_named(code, lost):
    async with Sandbox("lua", **HOST_CODE) as box:
        await value_of(box, code)
        assert await kill(box) == lost


async def test_what_holds_a_function_that_is_no_longer_passed_is_named():
    made = "shared = {1} a = {shared, get} b = shared local get = get function f() get() end"
    result = await run_on(await dump_after(made, functions=FUNCTIONS), "a, b, b == shared, f")
    assert (result.value, result.lost) == ([None, [1], True, None], ["a", "f"])


async def test_a_newer_setup_takes_effect_wherever_no_snippet_made_a_change():
    old = "C = {a = 1, b = 1, inner = {1}} gone = {} function f() return 1 end"
    new = "C = {a = 2, b = 2, inner = {2}} function f() return 2 end"
    state = await dump_after("C.a = 9 inner, g, held = C.inner, f, {gone}", setup=old)
    result = await run_on(state, "C, inner == C.inner, g(), held", setup=new)
    assert result.value == [{"a": 9, "b": 2, "inner": [2]}, True, 2, None]
    assert result.lost == ["held"]


async def test_a_newer_module_takes_effect_and_is_loaded_silently():
    source = "print 'loading' return {{f = function() return {} end}}"
    state = await dump_after("f = require('m').f", modules={"m": source.format(1)})
    result = await run_on(state, "f(), require('m').f == f", modules={"m": source.format(2)})
    assert (result.value, result.output, result.lost) == ([2, True], "", [])


async def test_a_module_that_called_the_host_is_not_loaded_again():
    calls = []
    source = "local n = count() return {get = function() return n end}"
    options = {"functions": {"count": lambda: calls.append(1) or len(calls)}}
    state = await dump_after("m = require 'm'", modules={"m": source}, **options)
    same = await run_on(state, "m.get(), m == require 'm'", modules={"m": source}, **options)
    assert (same.value, same.lost, calls) == ([1, True], [], [1])
    newer = await run_on(state, "m", modules={"m": source + " -- newer"}, **options)
    assert (newer.value, newer.lost) == (None, ["m"])


async def test_one_change_in_a_large_table_of_the_setups_is_all_that_is_saved():
    setup = "T = {} for i = 1, 20000 do T[i] = {id = i} end"
    state = await dump_after("T[777].id = 0", setup=setup)
    assert len(state) < 2000
    assert (await run_on(state, "T[777].id, T[778].id, #T", setup=setup)).value == [0, 778, 20000]


async def test_a_dump_holds_nothing_that_only_a_weak_table_of_the_setups_has():
    state = await dump_after("key = {} private[key] = 'SECRET'", "key = nil", **HOST_CODE)
    assert b"SECRET" not in state


async def test_a_dump_holds_nothing_that_was_deleted():
    made = """token = 'SECRET' function f() return 1 end seen[1] = 'SECRET'
        cache = setmetatable({}, {__mode = 'v'}) cache[1] = {'SECRET'} held = cache[1]
        private[held] = 'SECRET'"""
    state = await dump_after(made, "token, seen, held = nil", "x = 1", **HOST_CODE)
    assert b"SECRET" not in state
    assert b"SECRET" in await dump_after(made, "x = 1", **HOST_CODE)


async def test_saving_and_restoring_run_no_metamethod():
    setup = """calls, meta = 0, {}
        for name in ('index newindex eq lt len pairs tostring name call'):gmatch '%a+' do
          meta['__' .. name] = function() calls = calls + 1 end
        end
        T = setmetatable({inner = setmetatable({}, meta)}, meta)"""
    async with Sandbox("lua", setup=setup) as box:
        await value_of(
            box, "t = setmetatable({1, nil, 3}, meta) u = {[t] = t} rawset(T.inner, t, t)"
        )
        assert await kill(box) == []
        assert await value_of(box, "calls, rawequal(rawget(T.inner, t), u[t])") == [0, True]


async def test_saving_rows_runs_no_metamethod_of_strings(lua):
    await value_of(
        lua,
        """rows = {} for i = 1, 900 do rows[i] = {id = i, ok = i % 2 == 0} end
        getmetatable('').__tostring = error""",
    )
    assert await kill(lua) == []
    assert await value_of(lua, "rows[899].ok, rows[900].ok") == [False, True]


async def test_a_variable_that_there_is_no_memory_to_save_does_not_cost_the_others(lua):
    await value_of(
        lua, "a = {1} big = {} for i = 1, 150 do big[i] = i .. ('x'):rep(1e6) end z = {a}"
    )
    assert await kill(lua) == ["big"]
    assert await value_of(lua, "z[1] == a, big") == [True, None]


async def test_saving_leaves_its_memory_to_the_next_snippet(lua):
    await value_of(lua, "text = ('x'):rep(80e6)")
    assert await value_of(lua, "#('y'):rep(60e6)") == 60e6
    assert await kill(lua) == []
    assert await value_of(lua, "#text + #('y'):rep(60e6)") == 140e6
