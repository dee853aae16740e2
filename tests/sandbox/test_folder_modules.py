"""A snippet imports or requires the files of its working folder, and never gets a stale one."""

import pytest

from sandbox import Mount, Sandbox
from sandbox.embedding import Suspended
from tests.recording import Recorder

SHOP = {
    "shop/__init__.py": b"from .cart import Cart\n",
    "shop/rates.py": b"TAX = 1\n",
    "shop/cart.py": b"""
from dataclasses import dataclass, field
from . import rates
from .rates import TAX
print("loading")
made = []

@dataclass
class Cart:
    items: list = field(default_factory=list)
    def total(self):
        made.append(1)
        return sum(self.items) + TAX
""",
}
UTIL = {"util.py": b"def f(): return 1\n", "util.lua": b"return {f = function() return 1 end}"}
EDIT = {
    "python": "open('util.py', 'w').write('def f(): return 2\\n')\n",
    "lua": "io.open('util.lua', 'w'):write('return {f = function() return 2 end}'):close()\n",
}
LOAD = {"python": "import util\n", "lua": "util = require 'util'\n"}
SPIN = {"python": "while True: pass", "lua": "while true do end"}


async def value(box, code):
    result = await box.run(code)
    assert result.error is None
    return result.value


async def lost_by_a_kill(box, language):
    killed = await box.run(SPIN[language], timeout=0.05)
    assert killed.error.kind == "timeout"
    after = await box.run("")
    assert after.output == ""
    return killed.lost + after.lost


async def test_a_file_is_loaded_once_and_leaves_nothing_behind(language, pick):
    async with Sandbox(language, files=UTIL) as box:
        result = await box.run(LOAD[language] + "util.mark = 5\n0 + util.f()")
        assert (result.value, result.files) == (1, {})
        assert await value(box, LOAD[language] + "util.mark") == 5
        listing = pick("os.listdir()", "import os\nsorted(os.listdir())")
        assert await value(box, listing) == ["util.lua", "util.py"]


@pytest.mark.parametrize("steps", [1, 3])
async def test_an_edit_of_the_same_size_is_seen_by_the_next_import(language, steps):
    parts = [LOAD[language], EDIT[language], LOAD[language] + "0 + util.f()"]
    async with Sandbox(language, files=UTIL) as box:
        results = [await box.run(code) for code in (parts if steps == 3 else ["".join(parts)])]
    assert (results[-1].value, results[-1].output) == (2, "")


async def test_a_module_runs_again_only_if_what_it_imports_has_changed(language, pick):
    files = UTIL | {
        "app.py": b"from util import f\nn = f()",
        "app.lua": b"return {n = require('util').f()}",
        "other.py": b"",
        "other.lua": b"return {}",
    }
    load = pick("app, other = require 'app', require 'other'\n", "import app, other\n")
    async with Sandbox(language, files=files) as box:
        assert await value(box, load + "other.n = 10\napp.n") == 1
        assert await value(box, EDIT[language] + load + "app.n + other.n") == 12


async def test_a_variable_that_holds_old_code_is_named_until_it_is_set_again(language, pick):
    load = pick("f = require('util').f\n", "from util import f\n")
    async with Sandbox(language, files=UTIL) as box:
        await box.run(load)
        note = pick("f (util.lua)", "f (util.py)")
        assert note in (await box.run(EDIT[language])).output
        assert (await box.run("x = 1")).output == ""
        assert note in (await box.run("f()")).output
        fresh = await box.run(load + "0 + f()")
        assert (fresh.value, fresh.output) == (2, "")


@pytest.mark.parametrize(
    "again",
    ["", "import importlib\nimportlib.reload(util)", "import sys\nsys.modules.pop('util', 0)"],
)
async def test_a_variable_that_holds_a_python_module_follows_its_file(again):
    async with Sandbox("python", files=UTIL) as box:
        assert await value(box, f"import util\n{EDIT['python']}{again}\nutil.f()") == 2
        assert await lost_by_a_kill(box, "python") == []
        assert await value(box, "util.f()") == 2


async def test_a_write_through_a_file_that_was_already_open_is_seen():
    async with Sandbox("python", files=UTIL) as box:
        await box.run("file = open('util.py', 'r+')\nimport util")
        await box.run("file.write('def f(): return 2'); file.close()")
        assert await value(box, "util.f()") == 2


async def test_unittest_and_mock_use_the_code_that_was_just_edited():
    test = b"""
import unittest, util
from unittest import mock
class Test(unittest.TestCase):
    def test_f(self):
        with mock.patch("util.f", return_value=7):
            self.assertEqual(util.f(), 7)
        self.assertEqual(util.f(), 2)
"""
    run = "unittest.TextTestRunner().run(unittest.TestLoader().discover('checks')).wasSuccessful()"
    async with Sandbox("python", files=UTIL | {"checks/test_util.py": test}) as box:
        result = await box.run(f"import unittest\na = {run}\n{EDIT['python']}[a, {run}]")
    assert (result.value, list(result.files)) == ([False, True], ["util.py"])
    assert 'File "./checks/test_util.py", line 8' in result.output


async def test_a_package_has_relative_imports_and_data_files():
    async with Sandbox("python", files=SHOP | {"shop/rate.txt": b"7"}) as box:
        assert await value(box, "import shop\nshop.Cart([2]).total()") == 3
        await box.run("open('shop/rates.py', 'w').write('TAX = 5')")
        assert await value(box, "from shop import rates, Cart\n[rates.TAX, Cart().total()]") == [
            5,
            5,
        ]
        read = "import importlib.resources as r\n(r.files('shop') / 'rate.txt').read_text()"
        assert await value(box, read) == "7"


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("\nimport socket", "line 2 of the file bad.py"),
        ("\nimport anyio", "'anyio' cannot be imported"),
        ("\nx = len.__globals__", "line 2 of the file bad.py: '__globals__' reaches"),
    ],
)
async def test_a_file_is_under_the_policy_of_snippets(source, said):
    async with Sandbox("python", files={"bad.py": source.encode()}) as box:
        for code in (
            "import bad",
            "import sys, pkgutil\nsys.path.append('.')\npkgutil.resolve_name('bad')",
        ):
            error = (await box.run(code)).error
            assert (error.kind, said in error.message) == ("refused", True)


async def test_an_error_names_the_file_and_a_repaired_file_loads(language, pick):
    files = {"util.py": b"\nraise ValueError('no')", "util.lua": b"\nerror('no')"}
    async with Sandbox(language, files=files) as box:
        error = (await box.run("\n\n" + LOAD[language])).error
        assert (error.line, "line 2 of the file util." in error.message) == (3, True)
        assert await value(box, EDIT[language] + LOAD[language] + "0 + util.f()") == 2


async def test_a_package_can_catch_the_failure_of_an_optional_part():
    files = {
        "pkg/__init__.py": b"try:\n    from .fast import n\nexcept ImportError:\n    n = 1",
        "pkg/fast.py": b"from ._native import n",
    }
    async with Sandbox("python", files=files) as box:
        assert await value(box, "import pkg\npkg.n") == 1
        assert await value(box, "open('pkg/fast.py', 'w').write('n = 2')\nimport pkg\npkg.n") == 2


async def test_old_code_is_found_inside_a_collection(language, pick):
    async with Sandbox(language, files=UTIL) as box:
        await box.run(
            LOAD[language] + pick("steps = {{run = util.f}}", "steps = [{'run': util.f}]")
        )
        assert "steps (util." in (await box.run(EDIT[language])).output


async def test_a_lua_file_cannot_be_bytecode_or_lie_outside_the_folder(tmp_path):
    (tmp_path / "secret.lua").write_text("return 1")
    async with Sandbox("lua", files={"dumped.lua": b"\x1bLuaT\0"}, isolation="process") as box:
        assert "binary chunk" in (await box.run("require 'dumped'")).error.message
        outside = await box.run(f"package.path = '{tmp_path}/?.lua' require 'secret'")
        assert "not found" in outside.error.message


async def test_a_file_does_not_take_the_place_of_the_sandboxs_own_modules():
    files = {f"{name}.py": b"mine = 1" for name in ("json", "colorsys", "sandbox", "msgspec")}
    async with Sandbox("python", files=files | {"anyio.py": b"mine = 1"}) as box:
        await box.run("import sys\nsys.path.insert(0, '.')")
        assert (
            await value(box, "import colorsys, json\njson.dumps(colorsys.ONE_THIRD > 0)") == "true"
        )
        for code in ("import sandbox", "from json import mine", "colorsys.mine"):
            assert "another name" in (await box.run(code)).error.message
        assert await value(box, "import anyio\nanyio.mine") == 1
    async with Sandbox("lua", files={"json.lua": b"return 1"}) as box:
        assert await value(box, "require('json') == json") is True


async def test_python_state_survives_a_kill_and_no_file_runs_again():
    async with Sandbox("python", files=SHOP) as box:
        await box.run("import shop\ncart = shop.Cart([2])\ntotal = cart.total\ntotal()")
        assert await lost_by_a_kill(box, "python") == []
        result = await box.run("from shop.cart import *\n[total(), made, isinstance(cart, Cart)]")
        assert (result.value, result.output) == ([3, [1, 1], True], "")
        await box.run("open('shop/rates.py', 'w').write('TAX = 5')")
        assert await lost_by_a_kill(box, "python") == []
        assert await value(box, "[cart.total(), shop.Cart([2]).total()]") == [3, 7]


async def test_lua_state_survives_a_kill_and_no_file_runs_again():
    counter = b"print('loading') local n = 0 return {next = function() n = n + 1 return n end}"
    async with Sandbox("lua", files=UTIL | {"lib/counter/init.lua": counter}) as box:
        await box.run("step = require('lib.counter').next step() require 'util'")
        assert await lost_by_a_kill(box, "lua") == []
        result = await box.run("return {step(), require('lib.counter').next()}")
        assert (result.value, result.output) == ([2, 3], "")
        assert await value(box, EDIT["lua"] + "return require('util').f()") == 2


async def test_a_module_that_cannot_be_saved_is_named_and_loads_again(language, pick):
    files = {
        "util.py": b"g = (n for n in ())\nn = 1",
        "util.lua": b"return {n = 1, g = coroutine.create(print)}",
    }
    async with Sandbox(language, files=files) as box:
        await box.run(pick("require('util').n = 2", "__import__('util').n = 2"))
        assert any("util" in name for name in await lost_by_a_kill(box, language))
        assert await value(box, LOAD[language] + "util.n") == 1


async def test_a_dump_has_the_modules_and_the_path(language, pick):
    files = {f"src/{name}": data for name, data in UTIL.items()}
    path = pick(
        "package.path = 'src/?.lua'\n", "import os, sys\nsys.path.append(os.path.abspath('src'))\n"
    )
    async with Sandbox(
        language, files=files | {"src/b.py": b"n = 3", "src/b.lua": b"return {n = 3}"}
    ) as box:
        await box.run(path + LOAD[language] + "util.mark = 5")
        dumped = await box.dump()
    async with Sandbox(language, state=dumped) as box:
        other = pick("b = require 'b'\n", "import b\n")
        assert await value(box, other + LOAD[language] + "util.f() + util.mark + b.n") == 9


@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import repo.app\nrepo.app.n"),
        ("python", "import sys\nsys.path.insert(0, 'repo')\nimport app\napp.n"),
        ("python", "import os\nos.chdir('repo')\nfrom pkg.part import n\nn"),
        ("lua", "require('repo.pkg.part')"),
        ("lua", "package.path = 'repo/?.lua;' .. package.path\nreturn require('app')"),
    ],
)
async def test_a_mounts_files_can_be_imported(tmp_path, writable, language, code):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/part.py").write_text("n = 4")
    (tmp_path / "pkg/part.lua").write_text("return 4")
    (tmp_path / "app.py").write_text(f"from {'.' if 'repo.app' in code else ''}pkg.part import n")
    (tmp_path / "app.lua").write_text("return require 'pkg.part'")
    async with Sandbox(language, files={"repo": Mount(tmp_path, writable=writable)}) as box:
        assert await box.check(code) == []
        result = await box.run(code)
    assert (result.value, result.error, result.files) == (4, None, {})


async def test_a_missing_module_is_refused_with_the_file_that_was_looked_for(language, pick):
    code = pick("require 'Util'", "import Util")
    async with Sandbox(language, files=UTIL) as box:
        for error in (*await box.check(code), (await box.run(code)).error):
            assert error.kind == "refused"
            assert f'Did you mean "util.{pick("lua", "py")}"' in error.message
        assert len(await box.check(code)) == 1


async def test_the_setup_can_import_a_file(language):
    async with Sandbox(language, files=UTIL, setup=LOAD[language]) as box:
        await box.run("util.mark = 5")
        assert await lost_by_a_kill(box, language) == []
        assert await value(box, "util.mark + util.f()") == 6
        assert await value(box, EDIT[language] + LOAD[language] + "0 + util.f()") == 2


async def test_a_run_that_edits_and_imports_is_replayed_in_a_new_guest(sessions, language):
    session = sessions.new(files=UTIL)
    await session.run(LOAD[language], Recorder())
    code = f"a = util.f()\n{EDIT[language]}{LOAD[language]}b = ask(util.f())\na + b + util.f()"
    with pytest.raises(Suspended):
        await session.run(code, Recorder())
    result = await sessions.copy(session).continue_run(Recorder())
    assert (result.value, result.error, result.lost) == (5, None, [])
