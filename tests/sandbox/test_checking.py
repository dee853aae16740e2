"""`check` finds the sure mistakes in a snippet, and reports nothing in one that is correct."""

import ast
import json
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict

from sandbox import Limits, Sandbox

TESTS = Path(__file__).parent.parent


class Address(BaseModel):
    model_config = ConfigDict(extra="forbid")
    city: str
    floor: int = 0


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    barks: bool


@pytest.fixture
def made():
    """The calls that reached a function or a validator."""
    return []


@pytest.fixture
async def shop(language, made):
    def opened(name):
        made.append(f"validated {name}")
        if f"open {name}" not in made:
            raise ValueError("no such account")
        return name

    def pay(to: str, cents: int, note: str = ""):
        made.append(f"pay {to}")
        return cents

    def ship(address: Address, tags: list[str] | None = None): ...
    def adopt(pet: Cat | Dog, n: int = 1): ...
    def close(account: Annotated[str, AfterValidator(opened)]): ...
    def find(id: int):
        return [{"id": id}]

    functions = {"pay": pay, "ship": ship, "adopt": adopt, "close": close, "Orders": {"find": find}}
    functions["begin"] = lambda name: made.append(f"open {name}")
    setup = {"lua": "function init() rate = 2 end", "python": "def init():\n global rate; rate = 2"}
    modules = {"tax": {"lua": "VAT = 1", "python": "import builtins; builtins.VAT = 1"}[language]}
    async with Sandbox(
        language, functions=functions, setup=setup[language], modules=modules
    ) as box:
        yield box


def in_both(*cases):
    """Each case is Lua's code, Python's and any more values. `...` for Python's means the same."""
    rows = []
    for lua, python, *rest in cases:
        codes = {"lua": lua, "python": lua if python is ... else python}
        rows += [(language, code, *rest) for language, code in codes.items() if code]
    return rows


WRONG = in_both(
    ("pya('a', 1)", ..., "'pya' is not defined"),
    ("x = totl + 1", ..., "'totl' is not defined"),
    ("pay(custmer, 1)", ..., "'custmer' is not defined"),
    ("x = 'a' .. nope", "nope += 1", "'nope' is not defined"),
    ("for _, row in ipairs(rows) do end", "for row in rows: pass", "'rows' is not defined"),
    ("for i = 1, count do end", "range(count)", "'count' is not defined"),
    ("Orders.fnd(1)", ..., "Orders has no 'fnd'. Did you mean 'Orders.find'?"),
    ("Orders(1)", ..., "Orders is not a function. It has Orders.find."),
    ("pay('a')", ..., "'cents'. Call it as pay(to: str, cents: int, note: str = '')"),
    ("pay('a', 1, 'n', 4)", ..., "too many positional arguments"),
    ("pay{to = 'b', cent = 2}", "pay('b', cent=2)", "Call it as pay("),
    ("local n = 'x' pay{to = n, cents = 2, not_ = n}", "n = 'x'; pay(n, 2, not_=n)", "'not_'"),
    ("local n = 'x' pay(n, 'many')", "n = 'x'; pay(n, 'many')", "cents: Input should be"),
    ("Orders:find('x')", "Orders.find('x')", "id: Input should be"),
    ("local n = 1 ship({floor = n}, {})", "n = 1; ship({'floor': n})", "address.city: Field"),
    ("local n = 1 ship({city = 'a', flor = n}, {})", "n=1; ship({'city':'a','flor':n})", "flor"),
    ("ship({city = 'a'}, {'a', {1}})", "ship({'city': 'a'}, ('a', [1]))", "tags.1"),
    ("close()", ..., "'account'"),
    ("for i = 1, 2 do pay('a') end", "for i in range(2): pay('a')", "'cents'"),
    ("for _, o in ipairs(Orders.find(1)) do if o.id > 0 then pay('a') end end", None, "'cents'"),
    (None, "[pay('a') for o in Orders.find(1) if o['id'] > 0]", "'cents'"),
    ("if pay('a', 1) > 5 then x = 1 else nope() end", "1 if pay('a', 1) > 5 else nope", "'nope'"),
    ("local function f() pay('a') end f()", "(lambda: pay('a'))()", "cents"),
    ("function f() nope() end local function g() f() end g()", None, "'nope'"),
    ("parallel_map(function(x) pay(x, 'y') end, {'a'})", None, "cents"),
    (None, "parallel_map(lambda x: pay(x, 'y'), ['a'])", "cents"),
    (None, "if __name__ == '__main__': pay('a')", "'cents'"),
    (None, "await pay('a')", "'cents'"),
    ("os.execute('ls')", "import socket", "cannot be imported|is not available"),
)


@pytest.mark.parametrize(("language", "code", "words"), WRONG)
async def test_a_sure_mistake_is_found_and_would_have_failed(shop, made, code, words):
    code = f"pay('first', 1)\n{code}"
    [error] = await shop.check(code)
    assert error.line == 2 and any(each in error.message for each in words.split("|"))
    assert made == []
    assert (await shop.run(code)).error.line == 2


CORRECT = in_both(
    ("pay('a', '12')", ...),
    ("pay('a', 2.0)", ...),
    ("""ship('{"city": "a"}', '["x"]')""", ...),
    ("ship({city = 'a'}, {})", "ship({'city': 'a'}, ())"),
    ("pay{to = 'a', cents = 1, unused = nil}", "pay(cents=-1, to='a')"),
    ("pay('a', 1, nil, nil) pay('a', 1, unset)", "pay('\\ud800', 10**30); pay('a', 2**70 - 1)"),
    ("local t = {to = 'a'} t.cents = 1 pay(t)", "t = {'cents': 1}; pay('a', **t)"),
    ("pay(table.unpack{'a', 1})", "pay(*['a', 1])"),
    ("local function f(...) pay(...) end f('a', 1)", "def f(*a): pay(*a)\nf('a', 1)"),
    ("x = 1 pay('a', x > 0 and 1 or 'many')", "x = 1; pay('a', 1 if x else 'many')"),
    ("x = 1 pay('a', x or 'many')", "x = 1; pay('a', x or 'many')"),
    ("x = 1 adopt({kind = 'dog', barks = x > 0}, 1)", "adopt({'kind': 'dog', 'barks': 1 > 0})"),
    ("k = 'cat' adopt({kind = k}, 1)", "k = 'cat'; adopt({'kind': k})"),
    ("k = 'city' ship({[k] = 'a'}, {})", "k = 'city'; ship({k: 'a'})"),
    ("begin('new') close('new')", "begin('new'); close('new')"),
    ("Orders:find(1) Orders.find(Orders, 1)", "getattr(Orders, 'x', 0) and Orders.x"),
    ("pay = print pay()", "pay = print; pay()"),
    ("local function pay() end pay()", "def f(pay): pay()\nf(print)"),
    ("local f = pay f = print f()", "from os.path import join as pay; pay('a')"),
    ("function Orders.all() end Orders.all()", "Orders.all = print; Orders.all()"),
    ("rawset(Orders, 'all', print) Orders.all()", "setattr(Orders, 'all', print); Orders.all()"),
    ("for k, f in pairs{all = print} do Orders[k] = f end Orders.all()", None),
    ("init() x = rate + 1", "init(); rate + 1"),
    ("require 'tax' x = VAT + 1", "import tax; VAT + 1"),
    ("_G['n' .. 1] = 1 x = n1 + 1", "globals()['n1'] = 1; n1"),
    ("_ENV['n' .. 1] = 1 x = n1 + 1", "from math import *\nfloor(1.5)"),
    ("local _ENV = {f = print} local function g() f() end g()", None),
    ("load('n = 1')() x = n + 1", "exec('n = 1'); n"),
    ("pcall(function() pay('a') nope() end)", "try: pay('a'); nope\nexcept Exception: pass"),
    ("local function f() pay() end pcall(f)", "def f(): pay()\ntry: f()\nexcept TypeError: pass"),
    (None, "import contextlib\nwith contextlib.suppress(TypeError): pay()"),
    (None, "import asyncio\nawait asyncio.gather(pay('a'), return_exceptions=True)"),
    (None, "def f():\n try: pay()\n finally: return 1\nf()"),
    (None, "for i in [1]:\n try: made = 1\n finally: continue\nmade"),
    ("if cache then cache.x = 1 end", "try: cache\nexcept NameError: pass"),
    ("if Orders.all then Orders.all() end", "if hasattr(Orders, 'all'): Orders.all()"),
    ("if cache ~= nil then cache() end print(other)", "if 'cache' in dir(): cache"),
    ("if false then nope() pay() end", "if False: nope(); pay()"),
    ("if true then x = 1 else nope() end", "x = 1 if True else nope"),
    ("x = 1 if x > 5 then nope() pay() end", "x = 1\nif x > 5: nope(); pay()"),
    ("x = false and nope()", "False and nope(); 1 > 2 > nope; assert 1, nope"),
    ("for i = 1, 3 do if i > 5 then pay() end end", "for i in range(3):\n if i > 5: pay()"),
    ("for i = 1, 0 do pay() end for _ in pairs{} do pay() end", "for i in []: pay()"),
    ("x = 1 if x then return end nope()", "x = 1\nif x: exit()\nnope()"),
    ("goto done do nope() end ::done::", "def f():\n return\n nope()\nf()"),
    ("function later() return defined_later() end", "def later(): return defined_later()"),
    (None, "def g():\n yield nope\ng(); lazy = (nope for _ in [1])"),
    (None, "from __future__ import annotations\ndef f(a: Later) -> Later: ...\nf(1); x: Later"),
    (None, "match [1, {}]:\n case [a, {**b}, *c]: pass\nprint(a, b, c, __name__, (d := 1), d)"),
)


@pytest.mark.parametrize(("language", "code"), CORRECT)
async def test_a_correct_snippet_has_no_mistake(shop, made, code):
    assert await shop.check(code) == []
    assert made == []
    assert (await shop.run(code)).error is None


@pytest.mark.parametrize(
    ("language", "earlier", "code"),
    [
        ("lua", "n = 1", "x = n + 1"),
        ("python", "n = 1", "n + 1"),
        ("lua", "pay = print", "pay()"),
        ("python", "pay = print", "pay()"),
        ("lua", "Orders.find = print", "Orders.find()"),
        ("python", "Orders.find = print", "Orders.find()"),
        ("lua", "t = {f = function() pay = print n = 1 end}", "t.f() pay(n + 1)"),
        ("python", "class T:\n def f():\n  global pay, n; pay, n = print, 1", "T.f(); pay(n)"),
        ("lua", "G = _G", "G.n = 1 x = n + 1"),
        ("python", "G = globals()", "G['n'] = 1; n + 1"),
        ("lua", "run = load", "run('n = 1')() x = n + 1"),
        ("python", "run = exec", "run('n = 1'); n + 1"),
        ("python", "import builtins as b", "b.n = 1; n + 1"),
        ("lua", "co = coroutine.wrap(function() n = 1 end)", "co() x = n + 1"),
        ("python", "def g():\n global n; n = 1; yield\nco = g(); del g", "next(co); n + 1"),
        ("lua", "x = setmetatable(_G, {__index = function() return 1 end}) and 1", "x = n + 1"),
    ],
)
async def test_what_earlier_snippets_left_is_allowed_for(shop, earlier, code):
    assert (await shop.run(earlier)).error is None
    assert await shop.check(code) == []
    assert (await shop.run(code)).error is None


async def test_inputs_are_defined_if_they_are_named(shop):
    assert [error.kind for error in await shop.check("x = n + 1")] == ["mistake"]
    assert await shop.check("x = n + 1; pay()", inputs=["n", "pay"]) == []
    with pytest.raises(TypeError, match="a list of names"):
        await shop.check("x = n + 1", inputs="n")


async def test_all_mistakes_are_listed_in_order_up_to_a_hundred(shop):
    errors = await shop.check("pay('a')\nnope()\n\n" * 200)
    assert len(errors) == 100
    errors = await shop.check("pay('a')\nnope()" + "\n" * 200 + "Orders.x()")
    assert [error.line for error in errors] == [1, 2, 202]


def corpus(language):
    folder = TESTS / "sandbox" / "corpus"
    lines = (folder / f"{language}.jsonl").read_text().splitlines()
    files = [folder / f"{language}.txt"]
    if language == "python":
        files += [folder / "scripts.txt"]
    programs = [each for file in files for each in file.read_text().split("\n---\n")]
    return [json.loads(line)["code"] for line in lines] + programs


async def test_no_program_of_the_corpus_has_a_mistake(box, language):
    programs = corpus(language)
    assert len(programs) > 60
    assert [(code, errors) for code in programs if (errors := await box.check(code))] == []


def texts_in_the_tests():
    """Every text in the tests' source that may be a script with a call."""
    found = set()
    for path in TESTS.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        found |= {n.value for n in nodes if isinstance(n, ast.Constant) and type(n.value) is str}
    return sorted(text for text in found if "(" in text)


async def test_no_script_in_the_tests_that_has_a_mistake_can_run_to_its_end(language):
    """These scripts lack their own tests' tools and variables here, so many do have mistakes."""
    passed, failed, wrongly_refused = 0, 0, []
    box = Sandbox(language, limits=Limits(timeout=0.3))
    for code in texts_in_the_tests():
        kinds = {error.kind for error in await box.check(code)}
        passed += not kinds
        if kinds == {"mistake"}:
            result = await box.run(code)
            failed += result.error is not None
            wrongly_refused += [] if result.error else [code]
            # What it has defined, or may yet define, would hide the next scripts' mistakes.
            if result.assigned or not await box.check("never_defined()"):
                box.close()
                box = Sandbox(language, limits=Limits(timeout=0.3))
    box.close()
    print(f"{language}: {passed} without a mistake, and {failed} with one that then failed")
    assert wrongly_refused == []
    assert passed > 200 and failed > 200
