"""A snippet's error says which line failed, and what to try next."""

import pytest

from sandbox import Sandbox


def search(query: str, limit: int = 5):
    return []


@pytest.fixture
async def box(language):
    async with Sandbox(language, functions={"search": search, "Orders": {"find": search}}) as box:
        yield box


@pytest.mark.parametrize(
    ("language", "code", "kind", "way_forward"),
    [
        ("lua", "serch('x')", "runtime", "'serch' is not defined. Did you mean 'search'?"),
        ("lua", "return Orders.fnd('x')", "runtime", "Did you mean 'Orders.find'?"),
        ("lua", "find('x')", "runtime", "Did you mean 'Orders.find'?"),
        ("lua", "Orders('x')", "runtime", "not a function. It has Orders.find."),
        ("lua", "return search()", "runtime", "Call it as search(query: str, limit: int = 5)"),
        ("lua", "require('search')", "refused", "provides search, Orders, with no import"),
        ("lua", "io.open('x')", "refused", "use print()"),
        ("lua", "os.getenv('HOME')", "refused", "only time, date"),
        ("lua", "x = = 1", "syntax", "near '='"),
        ("lua", "if x != 1 then end", "syntax", "`~=` for `!=`"),
        ("lua", "x += 1", "syntax", "no `+=`"),
        ("lua", "unpack({})", "runtime", "Write `table.unpack`"),
        ("lua", "error({0/0 ~= 1, 1/0, '\\xff'})", "runtime", '[true,Infinity,"\\\\xff"]'),
        ("python", "defaultdict(list)", "runtime", "`from collections import defaultdict`"),
        ("lua", "error({code = 7})", "runtime", '{"code":7}'),
        ("lua", "json.decode('{')", "runtime", "json: Expecting"),
        ("python", "serch('x')", "runtime", "'serch' is not defined. Did you mean 'search'?"),
        ("python", "Orders.fnd('x')", "runtime", "Did you mean 'find'?"),
        ("python", "'a'.uper()", "runtime", "Did you mean 'upper'?"),
        ("python", "search(q='x')", "runtime", "Call it as search(query: str, limit: int = 5)"),
        ("python", "import requests", "refused", "These can: the standard modules"),
        ("python", "import socket", "refused", "There is no network"),
        ("python", "import search", "refused", "needs no import"),
        ("python", "from tools import search", "refused", "needs no import"),
        ("python", "json.dumps(1)", "runtime", "Write `import json` first"),
        ("python", "await search", "runtime", "Call it: search(...)"),
        ("python", "await (search(q) for q in 'ab')", "runtime", "asyncio.gather(*"),
        ("python", "lambda: [x async for x in y]", "syntax", "async"),
        ("python", "open('x')", "refused", "io.StringIO"),
        ("python", "eval('print.__globals__')", "refused", "Use ordinary attributes"),
        ("python", "input()", "runtime", "nobody is at a keyboard"),
        ("python", "sys.argv", "runtime", "Write `import sys` first"),
        ("python", "return 1", "syntax", "leave out `return`"),
        ("python", "x = (", "syntax", "never closed"),
    ],
)
async def test_an_error_has_its_kind_its_line_and_a_way_forward(box, code, kind, way_forward):
    error = (await box.run(f"x = 1\n\n{code}")).error
    assert (error.kind, error.line) == (kind, 3)
    assert way_forward in error.message


async def test_the_stack_has_the_snippets_own_frames_and_none_of_ours(box, pick):
    await box.run(pick("function old()\n search()\nend", "def old():\n search()"))
    code = pick("\n\nfunction new()\n old()\nend; new()", "\n\ndef new():\n old()\nnew()")
    error = (await box.run(code)).error
    assert error.line == 4
    assert error.message.splitlines()[1:] == [
        "Stack, innermost first:",
        "  line 2 of an earlier snippet, in old",
        "  line 4, in new",
        "  line 5",
    ]


async def test_an_error_inside_a_coroutine_has_its_own_line(lua):
    error = (await lua.run("coroutine.wrap(function()\n error('inner')\nend)()")).error
    assert (error.line, error.message.splitlines()[0]) == (2, "inner")


async def test_a_local_from_an_earlier_snippet_is_said_to_be_gone(lua):
    await lua.run("local first, rows = 1, {}")
    assert "was a `local` of an earlier snippet" in (await lua.run("#rows")).error.message
    assert "local" not in (await lua.run("#other")).error.message
    # This kills the guest, and the next guest has not seen the earlier snippets.
    await lua.run("('x'):rep(1e10)")
    assert "If it was a `local`" in (await lua.run("#rows")).error.message


async def test_a_result_names_the_variables_that_were_set(box):
    assert (await box.run("b = 1; a = 2", inputs={"given": 1})).assigned == ["a", "b"]
    assert (await box.run("a = 3")).assigned == ["a"]


async def test_code_that_is_too_long_is_refused(box):
    assert "limit of 256 kB" in (await box.run(" " * 300_000)).error.message


async def test_a_bom_a_shebang_and_crlf_change_nothing(box):
    result = await box.run("\ufeff#!/usr/bin/env run\r\nprint('é')\r\nnope()\r\n")
    assert (result.output, result.error.line) == ("é\n", 3)
