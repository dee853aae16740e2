"""A run saves only the variables that it could reach, and none of its changes is missed."""

import pytest

from sandbox.embedding import MemoryAccount, pack_inputs
from tests.recording import Recorder, Sessions

ROWS = {
    "lua": "rows = {} for i = 1, 2000 do rows[i] = {id = i, team = 't' .. i % 50} end",
    "python": "rows = [{'id': i, 'team': f't{i % 50}'} for i in range(1, 2001)]",
}


async def run_each(session, *snippets, **options):
    for code in snippets:
        result = await session.run(code, Recorder(), **options)
        assert result.error is None
        await session.wait_for_snapshot()
    return result.value


async def restored(sessions, session, code, **options):
    """Evaluate code in a new guest that has the snapshot, and no log to put it right."""
    return await run_each(sessions.new(variables=session.variables, **options), code)


# In each of these, the last snippet adds 1 to the list `seen` without naming it.
INDIRECT_IN_PYTHON = {
    "an alias": ["other = seen", "other.append(1)"],
    "a container": ["box = {'in': (seen,)}", "box['in'][0].append(1)"],
    "a chain of aliases": ["a = []; b = [a, seen]; c = [a]", "a.append(seen)", "c[0][0].append(1)"],
    "an alias that outlives another": ["a = [seen]; b = [a]", "del a", "b[0][0].append(1)"],
    "a function": ["def note(): seen.append(1)", "note()"],
    "a function in a list": ["steps = [lambda: seen.append(1)]", "steps[0]()"],
    "a bound method": ["add = seen.append", "add(1)"],
    "a generator": ["lazy = (seen.append(1) for _ in 'a')", "next(lazy)"],
    "globals": ["globals()['se' + 'en'].append(1)"],
    "eval": ["eval('seen.append(1)')"],
    "a name in another script": ["\uff53een.append(1)"],
    "an f-string": ["f'{seen.append(1)}'"],
    "the main module": ["__import__('__main__').__dict__['seen'].append(1)"],
    "a module": ["import json; json.kept = seen; del json", "import json; json.kept.append(1)"],
    "a built-in": ["print.kept = seen", "print.kept.append(1)"],
    "a built-in's dict": ["print.__dict__['kept'] = seen", "print.kept.append(1)"],
    "setattr": ["setattr(print, 'kept', seen)", "print.kept.append(1)"],
    "a new built-in": ["import builtins; builtins.add = seen.append", "add(1)"],
    "standard output": [
        "import sys, types\nsink = types.SimpleNamespace(write=lambda _: seen.append(1))",
        "sys.stdout, old = sink, sys.stdout",
        "print(end='a')",
    ],
    "a redirection that is never ended": [
        "import contextlib\nclass Sink:\n  def write(self, _): seen[:] = [1]\n"
        "contextlib.redirect_stdout(Sink()).__enter__() and None",
        "print('a')",
    ],
    "a finalizer": ["class A:\n  def __del__(self): seen.append(1)\na = A()", "a = None"],
    "a finalizer in a cycle": [
        "class A:\n  def __del__(self): seen.append(1)\na = [A()]; a.append(a)",
        "len([[] for _ in range(6000)])",
        "del a",
        "len([[] for _ in range(200_000)])",
    ],
    "a weak reference": [
        "import weakref\nheld = {1}\nweakref.finalize(held, seen.append, 1) and None",
        "del held",
    ],
}
INDIRECT_IN_LUA = {
    "an alias": ["other = seen", "other[1] = 1"],
    "a container": ["box = {inside = {seen}}", "box.inside[1][1] = 1"],
    "a key": ["box = {[seen] = true}", "next(box)[1] = 1"],
    "a chain of aliases": ["a = {} b = {a} c = {a}", "a[1] = seen", "c[1][1][1] = 1"],
    "an alias that outlives another": ["a = {seen} b = {a}", "a = nil", "b[1][1][1] = 1"],
    "a function": ["function note() seen[1] = 1 end", "note()"],
    "a coroutine": ["later = coroutine.wrap(function() seen[1] = 1 end)", "later()"],
    "a metatable": ["proxy = setmetatable({}, {__newindex = seen})", "proxy[1] = 1"],
    "_G": ["_G['se' .. 'en'][1] = 1"],
    "_ENV": ["_ENV['se' .. 'en'][1] = 1"],
    "load": ["load('se' .. 'en[1] = 1')()"],
    "the library": ["math.kept = seen", "math.kept[1] = 1"],
    "a hook that removes itself": ["math.kept = seen", "math.kept[1] = 1 math.kept = nil"],
    "a method of strings": ["function string.note() seen[1] = 1 end", "('a'):note()"],
    "a hook that a function adds": [
        "function add() function string.note() seen[1] = 1 end end",
        "add()",
        "('a'):note()",
    ],
    "a replaced global": ["function print() seen[1] = 1 end", "print()"],
    "the metatable of strings": ["getmetatable('').__call = function() seen[1] = 1 end", "('a')()"],
    "the metatable of globals": [
        "setmetatable(_G, {__index = {hidden = seen}}) x = 1",
        "hidden[1] = 1",
    ],
    "null": ["rawset(json.null, 'kept', seen) return", "json.null.kept[1] = 1"],
    "a finalizer": [
        "collectgarbage('stop') setmetatable({}, {__gc = function() seen[1] = 1 end}) return",
        "collectgarbage()",
    ],
}
INDIRECT = [
    pytest.param(language, snippets, id=f"{language}: {name}")
    for language, cases in (("python", INDIRECT_IN_PYTHON), ("lua", INDIRECT_IN_LUA))
    for name, snippets in cases.items()
]


@pytest.mark.parametrize(("kind", "snippets"), INDIRECT)
async def test_a_change_is_saved_even_if_the_run_does_not_name_the_variable(kind, snippets):
    async with Sessions(kind) as sessions:
        session = sessions.new()
        await run_each(session, "seen = []" if kind == "python" else "seen = {}", *snippets)
        saved = await restored(sessions, session, "seen")
        assert saved == await run_each(session, "seen") and saved[0] == 1


async def test_a_change_through_the_hosts_own_code_is_saved(sessions, pick):
    setup = pick(
        "function note() seen[#seen + 1] = 1 end function string.note() note() end",
        "def note(): seen.append(1)",
    )
    session = sessions.new(setup=setup)
    await run_each(session, pick("seen = {} also = {note}", "seen = []; also = [note]"), "note()")
    assert await restored(sessions, session, "seen", setup=setup) == [1]
    await run_each(session, pick("also[1]()", "also[0]()"))
    assert await restored(sessions, session, "seen", setup=setup) == [1, 1]
    await run_each(session, pick("('a'):note()", "note()"))
    assert await restored(sessions, session, "seen", setup=setup) == [1, 1, 1]


async def test_an_input_that_the_run_does_not_name_is_saved(sessions):
    session = sessions.new()
    await run_each(session, "a = 1", "1")
    await run_each(session, "1", inputs={"a": 2, "b": 3})
    assert await restored(sessions, session, "a * b") == 6
    session.add_inputs(pack_inputs({"a": 5}))
    await run_each(session, "1")
    assert await restored(sessions, session, "a * b") == 15


async def test_a_change_through_a_view_of_an_array_is_saved():
    pytest.importorskip("pyarrow")
    async with Sessions("python") as sessions:
        session = sessions.new(dataframes=True)
        made = "import numpy; whole = numpy.zeros(3); inner = [whole[:1]]; outer = [inner]"
        await run_each(session, made, "x = 1", "outer[0][0][0] = 7", "x = 2")
        assert await restored(sessions, session, "whole.tolist()", dataframes=True) == [7, 0, 0]


async def test_of_several_large_variables_only_the_one_that_changed_is_sent(sessions, pick):
    session = sessions.new()
    make = pick(
        "{0} = {{}}; for i = 1, 20000 do {0}[i] = {{{0} = i, tags = {{'{0}' .. i}}}} end",
        "{0} = [{{'{0}': i, 'tags': ['{0}' + str(i)]}} for i in range(20_000)]",
    )
    await run_each(session, "first = 1", *(make.format(name) for name in "abc"))
    for name in "abcab":
        before = session.variables.parts
        await run_each(session, pick(f"{name}[20001] = {{{{}}, {{}}}}", f"{name}.append([[], []])"))
        new = [part for key, part in session.variables.parts.items() if key not in before]
        assert sum(map(len, new)) < sum(map(len, before.values())) / 2
    await run_each(
        session,
        pick("b[1] = a[1]; c[2].tags = b[2].tags", "b[1] = a[1]; c[2]['tags'] = b[2]['tags']"),
    )
    same = pick(
        "a[1] == b[1], c[2].tags == b[2].tags", "a[1] is b[1], c[2]['tags'] is b[2]['tags']"
    )
    assert await restored(sessions, session, same) == [True, True]


async def test_a_large_variable_is_sent_again_only_if_it_has_changed(sessions, language, pick):
    session = sessions.new()
    await run_each(session, ROWS[language], pick("top = rows[1]", "top = rows[0]"))
    [(key, part)] = session.variables.parts.items()
    await run_each(session, pick("function f() end", "def f(): pass"), "f()", "rows[5]")
    assert session.variables.parts[key] is part
    await run_each(session, "top['id'] = -1")
    assert len(session.variables.parts) == 1 and key not in session.variables.parts
    code = pick("{rows[1] == top, rows[1].id, rows[2000].team}", "rows[0] is top, top['id'], 't0'")
    assert await restored(sessions, session, code) == [True, -1, "t0"]


async def test_a_variable_that_found_no_room_is_saved_once_another_has_gone(sessions, pick):
    session, memory = sessions.new(), MemoryAccount(limit=20_000_000)
    text = pick("{0} = ('{0}'):rep(6e6)", "{0} = '{0}' * 6_000_000")
    await run_each(session, text.format("a"), text.format("b"), "x = 1", memory=memory)
    assert session.variables.unsaved == ["b"]
    await run_each(session, "a = 0", memory=memory)
    assert session.variables.unsaved == []
    assert await restored(sessions, session, pick("#b", "len(b)")) == 6_000_000


async def test_variables_that_the_host_had_no_memory_for_are_sent_again(sessions, language, pick):
    session = sessions.new()
    await run_each(session, ROWS[language])
    large = pick("text = ('a'):rep(2e6)", "text = 'a' * 2_000_000")
    await run_each(session, large, memory=MemoryAccount(limit=2**20))
    assert session.variables.unsaved == ["text"]
    await run_each(session, "x = 1")
    assert (
        await restored(sessions, session, pick("#rows + #text", "len(rows) + len(text)"))
        == 2_002_000
    )


async def test_a_lua_variable_may_have_any_text_as_its_name():
    async with Sessions("lua") as sessions:
        session = sessions.new()
        await run_each(session, "_G[''], _G['a\\0b'] = 1, 2", "x = 1")
        assert await restored(sessions, session, "_G[''] + _G['a\\0b']") == 3


async def test_a_wide_lua_table_is_restored():
    async with Sessions("lua") as sessions:
        session = sessions.new()
        made = "t = {{}, {}} for i = 1, 300 do t[1]['k' .. i], t[2]['k' .. i] = i, -i / 2 end"
        await run_each(session, made)
        expected = [{f"k{i}": i * factor for i in range(1, 301)} for factor in (1, -0.5)]
        assert await restored(sessions, session, "t") == expected


async def test_lua_records_of_many_shapes_are_restored():
    records = [{"id": 1, "ok": True}, {"id": 1.0, "ok": False}, {"id": "1", "ok": None}, {}, []]
    records += [{"tags": [i, "a", None, {"deep": i / 2}], f"key {i}": ""} for i in range(3000)]
    async with Sessions("lua") as sessions:
        session = sessions.new()
        await run_each(session, "rows[#rows + 1] = rows[1]", inputs={"rows": records})
        found = await restored(sessions, session, "rows")
        assert found == [*records, records[0]] and type(found[1]["id"]) is float
        assert await restored(sessions, session, "rows[1] == rows[#rows]")


NEARLY_PLAIN = {
    "a row that is there twice": ("v = [{'a': 1}] * 2", "v[0] is v[1]"),
    "a list at two depths": ("v = [[], [[]]]; v[1].append(v[0])", "v[1][1] is v[0]"),
    "a cycle": ("v = {'a': []}; v['a'].append(v)", "v['a'][0] is v"),
    "a tuple": ("v = [{'a': (1,)}]", "v == [{'a': (1,)}]"),
    "a tuple as a key": ("v = [{(1,): 2}]", "v == [{(1,): 2}]"),
    "other keys": ("v = [{1: 0, 2.5: 0, None: 0, b'': 0}]", "[*v[0]] == [1, 2.5, None, b'']"),
    "wide integers": (
        "v = [[2**70, '\\ud800', -0.0]]",
        "repr(v) == repr([[2**70, '\\ud800', -0.0]])",
    ),
    "long text, twice": ("v = ['a' * 5000] * 2", "v[0] is v[1]"),
    "long text of another's": ("v = [1, {'a': 'a' * 5000}]; w = v[1]['a']", "w is v[1]['a']"),
    "a long key": ("w = 'a' * 5000; v = [{w: 1}]", "[*v[0]][0] is w"),
    "parts of another's": (
        "v = [{'a': [1]}, [{}, [2]], {0: [3]}]; w = [v[1][1], v[0]['a'], v[2][0], v[1][0]]",
        "[*map(id, w)] == [*map(id, [v[1][1], v[0]['a'], v[2][0], v[1][0]])]",
    ),
    "many levels": ("v = w = []\nfor _ in range(60): v = [v]", "eval('v' + '[0]' * 60) is w"),
}


@pytest.mark.parametrize(("code", "check"), NEARLY_PLAIN.values(), ids=NEARLY_PLAIN)
async def test_python_data_that_is_nearly_plain_is_restored_exactly(code, check):
    async with Sessions("python") as sessions:
        session = sessions.new()
        await run_each(session, code)
        assert await restored(sessions, session, check) is True


async def test_a_key_of_a_subclass_of_str_is_not_saved_as_text():
    async with Sessions("python") as sessions:
        session = sessions.new()
        await run_each(session, "rows = [{'a': 1}, {type('Key', (str,), {})('a'): 1}]")
        assert await restored(sessions, session, "type([*rows[1]][0]).__name__") == "Key"


async def test_saving_and_restoring_keep_no_deleted_variable_alive():
    code = "import gc, weakref\ngc.disable()\nwatch = weakref.ref(a[0])\ndel a\nwatch() is None"
    async with Sessions("python") as sessions:
        session = sessions.new()
        await run_each(session, "a, b, c = [{1}], (2,), (3,)")
        assert await restored(sessions, session, code) is True
        assert await run_each(session, code) is True
