"""A null field reads as nil in Lua, and is still null when its record leaves."""

import pytest

from sandbox import Sandbox
from sandbox.embedding import Interface, Session, Variables

KILL = "('x'):rep(1e10)"
TASK = {"title": "Sweep", "owner": None}
NESTED = {"tasks": [TASK, None, {"a": None, "b": None}], "empty": {}, "by": {1: None}, "to": None}


async def test_a_null_reads_as_nil_in_a_map_and_as_json_null_in_a_list(lua):
    code = """
        local keys = {}
        for key in pairs(task) do keys[#keys + 1] = key end
        return task.owner == nil, keys, getmetatable(task) == nil, #list, list[2] == json.null
    """
    result = await lua.run(code, inputs={"task": TASK, "list": [None, None]})
    assert result.value == [True, ["title"], True, 2, True]


@pytest.mark.parametrize("value", [TASK, NESTED, {"a": None}, {}])
async def test_a_record_is_passed_on_and_returned_as_it_came(value):
    received = []
    functions = {"get": lambda: value, "put": lambda record, _: received.append(record)}
    async with Sandbox("lua", functions=functions) as box:
        result = await box.run("x = get(); collectgarbage(); put(x, 0); return {x}")
    assert result.value == received == [value]


async def test_json_and_print_keep_null_fields(lua):
    text = '{"a":null,"b":[null,{"c":null}],"d":{}}'
    code = "x = json.decode(text); print(x); return x.a == nil, json.encode(x)"
    result = await lua.run(code, inputs={"text": text})
    assert (result.value, result.output) == ([True, text], f"{text}\n")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("task.owner = 'me'", {"title": "Sweep", "owner": "me"}),
        ("task.owner = false", {"title": "Sweep", "owner": False}),
        ("task.owner = task.owner", TASK),
        ("task.owner = 'me'; task.owner = nil", TASK),
        ("task.title = nil", {"owner": None}),
        ("task.title = json.null", {"title": None, "owner": None}),
        ("setmetatable(task, {__index = function() return 1 end})", TASK),
        ("setmetatable(task, nil)", TASK),
    ],
)
async def test_a_changed_record_keeps_the_null_fields_that_have_no_value(lua, change, expected):
    assert (await lua.run(f"{change}; return task", inputs={"task": TASK})).value == expected


async def test_a_cycle_through_a_record_with_a_null_field_is_an_error(lua):
    result = await lua.run("task.owner = task; return task", inputs={"task": TASK})
    assert "cycle" in result.error.message


async def test_null_fields_are_restored_after_a_kill(lua):
    inputs = {"nested": NESTED, "task": TASK}
    await lua.run("task.owner = 'me'; task.title = json.null", inputs=inputs)
    assert (await lua.run(KILL)).lost == []
    result = await lua.run("nested, nested.to == nil, task.owner, task.title == json.null")
    assert result.value == [NESTED, True, "me", True]
    assert (await lua.run("task.owner = nil; return task")).value == {"title": None, "owner": None}


async def test_a_snapshot_from_the_first_release_is_restored():
    class NoFunctions:
        interface = Interface()

    snapshot = b"s\1\0\0\0xms\1\0\0\0a0s\1\0\0\0bm.s\1\0\0\0ct.."
    session = Session("lua", variables=Variables("lua", snapshot, []))
    result = await session.run("x, x.a == json.null", NoFunctions())
    await session.close()
    assert result.value == [{"a": None, "b": {}, "c": []}, True]


async def test_a_map_whose_key_is_null_goes_back_as_it_came(lua):
    assert (await lua.run("x", inputs={"x": {None: 1}})).value == {None: 1}


async def test_json_with_a_nul_or_a_byte_order_mark_is_read_as_utf_8(lua):
    assert "json: Expecting value" in (await lua.run(r'json.decode("[\0")')).error.message
    assert (await lua.run(r'json.decode("\u{feff}[1]")')).value == [1]


async def test_json_refuses_two_keys_that_it_would_write_alike(lua):
    result = await lua.run('json.encode{[2] = "a", ["2"] = "b"}')
    assert 'the keys 2 and "2" are the same in JSON' in result.error.message
