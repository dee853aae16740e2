"""The host's own code in a sandbox: its setup and its modules."""

import pytest

from sandbox import Limits, Sandbox, SandboxError
from sandbox.embedding import Interface, Session
from tests.processes import SPIN, guests, no_guests, wait_until
from tests.sandbox.losses import unsavable

SETUP = {
    "lua": """
RATE, seen, count = 2, {}, 0
function scale(n) return n * RATE end
function note(n) seen[#seen + 1] = n; count = count + 1 end
function string.shout(text) return text:upper() end
print("setting up")
""",
    "python": """
import math
RATE, seen, count = 2, [], 0
def scale(n): return math.floor(n * RATE)
def note(n):
    global count
    seen.append(n); count += 1
print("setting up")
""",
}
TAX = {
    "lua": "local tax = {}\nfunction tax.on(n)\n  return n + n // 4 end\nreturn tax",
    "python": "SHARE = 4\ndef on(n):\n    return n + n // SHARE",
}
IMPORT = {"lua": "tax = require('tax')\n", "python": "import tax\n"}


def value_of(language, expression):
    return f"return {expression}" if language == "lua" else expression


async def kill(box, language):
    result = await box.run(SPIN[language], timeout=0.02)
    assert result.error.kind == "timeout"
    return result


class NoCalls:
    interface = Interface()


async def test_the_setup_is_there_before_and_after_a_kill_and_is_never_reported(language):
    async with Sandbox(language, setup=SETUP[language]) as box:
        result = await box.run("x = scale(2)")
        assert (result.assigned, result.output) == (["x"], "")
        assert (await kill(box, language)).lost == []
        result = await box.run("scale(x)")
        assert (result.value, result.lost, result.assigned, result.output) == (8, [], [], "")


async def test_what_snippets_do_to_the_setups_data_outlives_a_kill(language):
    async with Sandbox(language, setup=SETUP[language]) as box:
        await box.run("RATE = 3; alias = seen; f = scale")
        await kill(box, language)
        await box.run("note(7)")
        assert (await kill(box, language)).lost == []
        await box.run("note(8)")
        assert (await box.run("f(1), seen, alias, count")).value == [3, [7, 8], [7, 8], 2]


async def test_the_setups_function_comes_back_if_the_one_that_replaced_it_is_lost(language):
    async with Sandbox(language, setup=SETUP[language]) as box:
        code = {"lua": "function scale() return 0 end", "python": "def scale(n): return 0"}
        assert (await box.run(code[language])).assigned == ["scale"]
        assert (await kill(box, language)).lost == []
        assert (await box.run("scale(1)")).value == 0
        await box.run(unsavable(language, "scale"))
        assert (await kill(box, language)).lost == ["scale"]
        assert (await box.run("scale(1)")).value == 2


@pytest.mark.parametrize("size", [2_000, 100_000])
async def test_a_large_table_of_the_setups_stays_out_of_the_snapshot(language, size):
    setup = {
        "lua": f"T = {{}}; for i = 1, {size} do T[i] = i end",
        "python": f"T = list(range({size}))",
    }
    session = Session(language, setup=setup[language])
    await session.run("x = 1; y = T", NoCalls())
    await session.wait_for_snapshot()
    assert len(session.variables.snapshot) < 250
    assert not (session.variables.parts or session.variables.unsaved)
    await session.close()


async def test_the_setup_outlives_an_eviction(language):
    setup = IMPORT[language] + SETUP[language]
    session = Session(language, setup=setup, modules={"tax": TAX[language]})
    await session.run("note(tax.on(scale(2)))", NoCalls())
    await session.park()
    assert session.is_whole
    await session.evict()
    await no_guests()
    result = await session.run("seen, scale(2)", NoCalls())
    assert (result.value, result.lost) == ([[5], 4], [])
    await session.close()


async def test_a_name_of_the_setups_that_a_snippet_deleted_stays_deleted(language):
    session = Session(language, setup=SETUP[language])
    await session.run({"lua": "scale = nil", "python": "del scale"}[language], NoCalls())
    await session.park()
    await session.evict()
    assert "'scale' is not defined" in (await session.run("scale(1)", NoCalls())).error.message
    await session.close()


async def test_stored_variables_go_with_a_newer_setup(language):
    old = Session(language, setup="RATE = 1")
    await old.run("x = 5", NoCalls())
    new = Session(language, setup="RATE = 2", variables=old.variables)
    assert (await new.run("x * RATE", NoCalls())).value == 10
    await old.close()
    await new.close()


async def test_sandboxes_with_different_code_share_a_fork_server_and_nothing_else(language):
    await no_guests()
    async with Sandbox(language, setup="secret = 1", modules={"tax": TAX[language]}):
        [first] = guests()
        async with Sandbox(language, setup="other = 2") as box:
            assert {guest.ppid() for guest in guests()} == {first.ppid()}
            assert (await box.run("secret + 1")).error
            assert (await box.run(IMPORT[language])).error.kind == "refused"


@pytest.mark.parametrize(
    ("setup", "problem"),
    [
        ("x = 1\ny = = 2", "line 2: "),
        ("x = 1\n\nx = missing()", "line 3: .*'missing' is not defined"),
        ("x = ping()", "it called ping. Setup runs again"),
    ],
)
async def test_a_broken_setup_is_raised_with_its_cause(language, setup, problem):
    pings = []
    box = Sandbox(language, setup=setup, functions={"ping": lambda: pings.append(1)})
    with pytest.raises(SandboxError, match=f"setup failed: {problem}"):
        await box.__aenter__()
    with pytest.raises(SandboxError, match="setup failed"):
        await box.run("1")
    box.close()
    assert pings == []
    await no_guests()


def test_an_endless_setup_is_stopped(language):
    wait_until(lambda: not guests())
    box = Sandbox(language, setup=SPIN[language], limits=Limits(timeout=0.1))
    with pytest.raises(SandboxError, match="setup failed: it did not end within 1 s"), box:
        pass
    assert not guests()


async def test_a_setup_that_runs_out_of_memory_says_so(language):
    setup = {"lua": "x = ('x'):rep(2^29)", "python": "x = 'x' * 2**29"}[language]
    with pytest.raises(SandboxError, match="setup failed: it ran out of memory"):
        await Sandbox(language, setup=setup).__aenter__()


async def test_the_setups_functions_can_call_the_host(language):
    setup = {
        "lua": "local get = get; function twice() return 2 * get() end",
        "python": "def twice(get=get): return 2 * get()",
    }
    async with Sandbox(language, setup=setup[language], functions={"get": lambda: 21}) as box:
        await box.run("x = 1")
        await kill(box, language)
        assert (await box.run("twice()")).value == 42


async def test_a_module_prints_only_when_a_snippet_first_loads_it(language):
    modules = {"tax": "print('loading')\n" + TAX[language]}
    code = IMPORT[language] + value_of(language, "tax.on(8)")
    async with Sandbox(language, modules=modules) as box:
        results = [await box.run(code), await box.run(code)]
        await kill(box, language)
        results.append(await box.run(code))
    assert [(r.value, r.output) for r in results] == [(10, "loading\n"), (10, ""), (10, "")]


CHANGES = {
    "a closure": (
        "def _make():\n n = [0]\n return (lambda: n.append(1)), (lambda: len(n))\n"
        "up, get = _make()",
        "up()",
        "up(); get()",
        3,
    ),
    "an instance": (
        "class C:\n def __init__(self): self.n = 0\n def up(self): self.n += 1; return self.n\n"
        "c = C(); up = c.up",
        "up(); other = C()",
        "[up(), c.n, type(other) is C is type(c)]",
        [2, 2, True],
    ),
    "a class": ("class C: n = 0\nc = C()", "C.n = 5", "[c.n, type(c) is C]", [5, True]),
    "a large table": (
        "T = [{'n': n} for n in range(30_000)]",
        "T[-1]['n'] = 0",
        "T[-1]",
        {"n": 0},
    ),
    "a part of a table": ("T = [{'n': 1}]", "row = T[0]", "row['n'] = 2; T", [{"n": 2}]),
    "a module's globals": (
        "import tax; from tax import on",
        "tax.SHARE = 2; also = tax.on",
        "[on(8), also is on]",
        [12, True],
    ),
    "a value that was drawn": (
        "import uuid, time; ID = [uuid.uuid4(), time.time()]",
        "seen = repr(ID)",
        "seen == repr(ID)",
        True,
    ),
}


@pytest.mark.parametrize(("setup", "change", "use", "expected"), CHANGES.values(), ids=CHANGES)
async def test_the_hosts_python_objects_are_as_snippets_left_them(setup, change, use, expected):
    async with Sandbox("python", setup=setup, modules={"tax": TAX["python"]}) as box:
        await box.run(change)
        for _ in range(2):
            assert (await kill(box, "python")).lost == (await box.run("0")).lost == []
        assert (await box.run(use)).value == expected


async def test_the_setups_connection_is_named_since_a_change_to_it_cannot_be_seen():
    setup = "import sqlite3\ndb = sqlite3.connect(':memory:'); db.execute('create table t(v)')"
    async with Sandbox("python", setup=setup) as box:
        await box.run("db.execute('insert into t values (1)'); held = [db]")
        assert (await kill(box, "python")).lost == ["db", "held"]
        assert (await box.run("db.execute('select * from t').fetchall()")).value == []


async def test_a_value_that_the_setup_does_not_make_the_same_again_is_named():
    setup = "import sqlite3\nN = sqlite3.connect(':memory:').execute('select random()').fetchone()"
    async with Sandbox("python", setup=setup) as box:
        await box.run("x = 1")
        lost = (await kill(box, "python")).lost
        assert lost + (await box.run("x")).lost == ["N"]


async def test_an_error_names_the_line_in_the_module_or_the_setup(language):
    async with Sandbox(language, setup=SETUP[language], modules={"tax": TAX[language]}) as box:
        error = (await box.run(IMPORT[language] + "x = tax.on({})")).error
        assert error.line == 2 and "line 3 of the module tax, in on" in error.message
        error = (await box.run("x = scale({})")).error
        assert error.line == 1 and "of the setup, in scale" in error.message


async def test_a_module_is_under_the_policy_and_can_be_tried_again(language):
    modules = {
        "lua": {"a": "\nio.open('x')", "b": "\nx = = 1"},
        "python": {"a": "\nimport socket", "b": "\nx = = 1", "c": "\nprint.__globals__"},
    }[language]
    async with Sandbox(language, modules=modules) as box:
        for name in [*modules, *modules]:
            error = (await box.run(IMPORT[language].replace("tax", name))).error
            assert error.kind == ("runtime" if name == "b" else "refused")
            assert "line 2" in error.message and f"module {name}" in error.message


async def test_a_missing_module_lists_those_that_exist(language):
    async with Sandbox(language, modules={"tax": ""}) as box:
        assert "tax" in (await box.run(IMPORT[language].replace("tax", "vat"))).error.message


async def test_python_modules_form_packages_and_work_with_the_standard_library():
    modules = {
        "shop.rates": "VAT = 25",
        "shop.cart": "from dataclasses import dataclass\nfrom .rates import VAT\n"
        "@dataclass\nclass Cart:\n    vat: int = VAT",
    }
    async with Sandbox("python", modules=modules) as box:
        code = "import inspect; from shop import cart; cart.Cart(), inspect.getsource(cart)"
        assert (await box.run(code)).value == [{"vat": 25}, modules["shop.cart"] + "\n"]


async def test_lua_modules_that_require_each_other_give_an_error():
    async with Sandbox("lua", modules={"a": "require 'b'", "b": "require 'a'"}) as box:
        assert "still loading" in (await box.run("require 'a'")).error.message


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"setup": b"x = 1"}, TypeError, "setup must be source text, not bytes"),
        ({"setup": "#" * 300_000}, ValueError, "setup cannot be used: the code is longer"),
        ({"modules": ["tax"]}, TypeError, "modules must map names"),
        ({"modules": {"tax": None}}, TypeError, "the module 'tax' must be source text"),
        ({"modules": {"my-tax": ""}}, ValueError, "a module cannot be named 'my-tax'"),
        ({"modules": {"json": ""}}, ValueError, "would hide Python's 'json'"),
        ({"on_output": []}, TypeError, "on_output must be a function"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        Sandbox("python", **options)


async def test_a_modules_name_cannot_open_one_of_the_guests_own():
    with pytest.raises(SandboxError, match="itself has a module named 'msgspec'"):
        await Sandbox("python", modules={"msgspec": ""}).__aenter__()
