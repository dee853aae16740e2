"""Calling a script's functions from the host, and checking a script without running it."""

import pytest

from sandbox import Sandbox, SandboxError
from tests.processes import SPIN

SCRIPT = {
    "lua": """
function echo(...) return select('#', ...), ... end
function fail(n)
  error('no ' .. n) end
function add(n) total = (total or 0) + n; print(total); return total end
rules = {double = function(n) return 2 * n end}
""",
    "python": """
def echo(*args, **kwargs): return len(args) + bool(kwargs), *args, *[kwargs][:len(kwargs)]
def fail(n):
    raise ValueError(f'no {n}')
def add(n): global total; total = globals().get('total', 0) + n; print(total); return total
class rules:
    def double(n): return 2 * n
""",
}


@pytest.fixture
async def box(language):
    async with Sandbox(language, functions={"ping": lambda: 1}) as box:
        assert (await box.run(SCRIPT[language])).error is None
        yield box


async def test_arguments_cross_as_data(box):
    text = "\"); error('pasted') --\n'''"
    result = await box.call("echo", text, None, [1, {"a": 2}], None)
    assert result.value == [4, text, None, [1, {"a": 2}], None]
    assert (await box.call("echo", 1, name="x", timeout=2)).value == [
        2,
        1,
        {"name": "x", "timeout": 2},
    ]
    assert (await box.call("echo", only=None)).value == [1, {"only": None}]
    assert (await box.call("echo", "x" * 3_000_000)).value == [1, "x" * 3_000_000]


async def test_a_call_is_a_run_whose_variables_are_saved(box, language):
    result = await box.call("add", 2)
    assert (result.value, result.output, result.assigned) == (2, "2\n", ["total"])
    assert (await box.run(SPIN[language], timeout=0.02)).lost == []
    assert (await box.run("total")).value == 2
    assert (await box.call("add", 2)).value == 4


async def test_an_error_has_its_line_in_the_script(box):
    error = (await box.call("fail", 3)).error
    assert (error.kind, error.line) == ("runtime", 4) and error.message.endswith("no 3")


async def test_dots_lead_to_a_member(box):
    assert (await box.call("rules.double", 4)).value == 8
    assert "triple" in (await box.call("rules.triple", 4)).error.message


async def test_only_a_scripts_functions_can_be_called(box):
    assert "Did you mean 'echo'?" in (await box.call("ecko")).error.message
    for name in ("print", "ping"):
        assert f"no function named '{name}'" in (await box.call(name)).error.message
    await box.run("n = 1")
    assert "'n' is not a function" in (await box.call("n")).error.message


async def test_a_name_cannot_lead_into_the_interpreter(python):
    await python.run("def f(): pass")
    assert (await python.call("f.__globals__.clear")).error.kind == "refused"


async def test_bad_names_and_arguments_are_raised(box):
    with pytest.raises(ValueError, match="not a valid name"):
        await box.call("echo(1)")
    with pytest.raises(TypeError, match="name must be text"):
        await box.call(print)
    with pytest.raises(TypeError, match="object"):
        await box.call("echo", object())
    with pytest.raises(SandboxError, match=r"await box\.call"):
        box.call_sync("echo")
    assert (await box.call("rules.double", 1)).value == 2


def test_a_modules_function_needs_no_import_and_can_call_the_host(language):
    source = {
        "lua": "return {price = function(n) return n * rate() end}",
        "python": "def price(n): return n * rate()",
    }
    modules = {"shop.rules": source[language]}
    with Sandbox(language, modules=modules, functions={"rate": lambda: 3}) as box:
        assert box.call_sync("shop.rules.price", 2).value == 6
        assert box.check_sync("x = 1") == []


async def test_check_runs_nothing_and_changes_nothing(box, language):
    assert await box.check("x = 1; print(ping())\n" + SPIN[language]) == []
    result = await box.run("x + 1")
    assert "'x' is not defined" in result.error.message and result.output == ""
    assert (await box.call("rules.double", 1)).value == 2


@pytest.mark.parametrize("code", ["x = 1\ny = = 2", "(" * 5000, "x" * 300_000])
async def test_check_gives_the_error_that_a_run_would(box, code):
    assert await box.check(code) == [(await box.run(code)).error]


async def test_check_lists_pythons_refusals_with_their_lines():
    code = """import tax, json
def f():
    import socket
    return f.__globals__
try:
    import numpy
except ImportError:
    from os import path
f.__code__
from . import x
"""
    async with Sandbox("python", modules={"tax": ""}) as box:
        errors = await box.check(code)
    assert [(e.kind, e.line) for e in errors] == [("refused", n) for n in (3, 4, 9, 10)]
    assert "no network" in errors[0].message


async def test_check_lists_what_lua_withholds_unless_the_script_provides_for_it(lua):
    code = """-- io.open()
local text = [[ require "x" ]] .. 'debug.x'
local function debug(x) end debug(1)
if package then package.x = 1 end
io.open("x")
local m = require "x"
os.execute("ls"); os.time(); text.io.x()
"""
    assert [(e.kind, e.line) for e in await lua.check(code)] == [("refused", n) for n in (5, 6, 7)]
    async with Sandbox("lua", modules={"x": ""}, files={}) as box:
        assert [error.line for error in await box.check(code)] == [7]
