"""Snippets that try to exhaust memory, the stack or time.

Each ends within its limit, with the right error, and costs the host almost no memory.
"""

import psutil
import pytest

from sandbox import Limits, Sandbox

FOREVER = "function() while true do end end"
BOMBS = [
    ("python", "x = []\nwhile True: x.append(bytes(1000) + bytes(len(x) % 9))", "memory", "64 MB"),
    ("python", "'x' * 10**10", "memory", "64 MB"),
    ("python", "x = None\nwhile True: x = [x]", "memory", "64 MB"),
    ("python", "def f(): f()\nf()", "runtime", "RecursionError"),
    ("python", "(" * 9999 + ")" * 9999, "syntax", "nested"),
    ("python", "-" * 100_000 + "1", "syntax", "nested"),
    ("python", "1" + "+1" * 50_000, "syntax", "nested"),
    ("python", "a = [0] * 999\nfor i in range(50): a = [a, a]\na", "runtime", "elements"),
    ("python", "['x' * 10**6] * 10**4", "runtime", "32 MB"),
    ("python", "range(10**12)", "runtime", "elements"),
    ("python", "raise ValueError('x' * 10**7)", "runtime", "characters omitted]"),
    (
        "lua",
        "local s, t = ('x'):rep(999), {}; while true do t[#t + 1] = s .. #t end",
        "memory",
        "64 MB",
    ),
    ("lua", "x = nil; while true do x = {x} end", "memory", "64 MB"),
    ("lua", "('x'):rep(1e10)", "memory", "64 MB"),
    ("lua", "local function f() return 1 + f() end; f()", "runtime", "stack overflow"),
    ("lua", "(" * 9999 + "1" + ")" * 9999, "syntax", "nested"),
    (
        "lua",
        "a = {('x'):rep(999):byte(1, -1)}; for i = 1, 50 do a = {a, a} end\na",
        "runtime",
        "elements",
    ),
    ("lua", "s, t = ('x'):rep(1e6), {}; for i = 1, 1e4 do t[i] = s end\nt", "runtime", "32 MB"),
    ("lua", "error(('x'):rep(1e6))", "runtime", "characters omitted]"),
]
HANGS = [
    ("python", "while True: print('x' * 99)"),
    ("python", "class A:\n def __repr__(self):\n  while True: pass\nA()"),
    ("python", "class E(Exception):\n def __str__(self):\n  while True: pass\nraise E"),
    ("python", "class A:\n def __del__(self):\n  while True: pass\nA(); 1"),
    ("lua", "while true do print('x') end"),
    ("lua", f"setmetatable({{}}, {{__gc = {FOREVER}}}); collectgarbage()"),
    ("lua", f"for _ in pairs(setmetatable({{}}, {{__pairs = {FOREVER}}})) do end"),
    ("lua", f"error(setmetatable({{}}, {{__tostring = {FOREVER}}}))"),
]


async def ends(language, code, **limits):
    host = psutil.Process()
    async with Sandbox(language, limits=Limits(**limits)) as box:
        await box.run("kept = 1")
        before = host.memory_info().rss
        result = await box.run(code)
        assert host.memory_info().rss - before < 16 * 2**20
        assert (await box.run("kept")).value == 1
    return result


@pytest.mark.parametrize(("language", "code", "kind", "limit"), BOMBS, ids=lambda x: x[:20])
async def test_a_bomb_ends_with_the_error_that_names_its_limit(language, code, kind, limit):
    limits = {"memory": 64 * 2**20} if kind == "memory" else {}
    error = (await ends(language, code, **limits)).error
    assert error.kind == kind and limit in error.message
    assert "sandbox" not in error.message


@pytest.mark.parametrize(("language", "code"), HANGS, ids=lambda x: x[:20])
async def test_code_that_never_returns_ends_at_the_deadline_wherever_it_hides(language, code):
    assert (await ends(language, code, timeout=0.3)).error.kind == "timeout"


async def test_saving_and_returning_variables_runs_none_of_their_code(language, pick):
    lua = f"""
        local f = {FOREVER}
        trap = setmetatable({{1}}, {{__pairs = f, __len = f, __index = f, __eq = f, __gc = f}})
        rows = {{}}; for i = 1, 52000 do rows[i] = {{i}} end
        setmetatable({{}}, {{__gc = f}})
        return trap
    """
    python = """
def f(*_):
    while True: pass
class Trap(list):
    __repr__ = __iter__ = __len__ = __reduce__ = __getstate__ = __del__ = f
rows = [[i] for i in range(52_000)]  # half-way between two collections, so that no run has the next
trap = [Trap()]
garbage = Trap(); list.append(garbage, garbage); del garbage
[1]
"""
    async with Sandbox(language, limits=Limits(timeout=1)) as box:
        assert (await box.run(pick(lua, python))).value == [1]
        assert (await box.run(pick("while true do end", "f()"))).error.kind == "timeout"
        result = await box.run(pick("#rows, type(trap)", "len(rows), type(trap).__name__"))
        assert (result.value, result.lost) == ([52_000, pick("table", "list")], [])
