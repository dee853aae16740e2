"""A lone surrogate, such as half of an emoji, becomes U+FFFD wherever it cannot be carried."""

import pytest

from sandbox import Sandbox


async def test_lua_gets_the_replacement_character_in_values_and_keys():
    value = ["cut \ud83d", {"\udc00é": ["\ud800\ud800"], "a\ud800": None}, "\ud83d\ude80"]
    expected = ["cut \ufffd", {"\ufffdé": ["\ufffd\ufffd"], "a\ufffd": None}, "🚀"]
    async with Sandbox("lua", functions={"get": lambda: value}) as box:
        assert (await box.run("x, get()", inputs={"x": value})).value == [expected, expected]


async def test_json_decode_replaces_an_escaped_surrogate(lua):
    assert (await lua.run(r"""json.decode('["\\ud83d!"]')""")).value == ["\ufffd!"]


@pytest.mark.parametrize("keys", [("\ud800", "\ud801"), ("\ud800", "\ufffd"), ("a", b"a")])
@pytest.mark.parametrize("item", [False, None])
async def test_keys_that_lua_would_merge_are_an_error(lua, keys, item):
    result = await lua.run("x", inputs={"x": dict.fromkeys(keys, item)})
    assert "two keys" in result.error.message


async def test_python_keeps_it_in_a_value_and_replaces_it_in_output_and_errors(python):
    result = await python.run("print(x); x", inputs={"x": "a\ud800"})
    assert (result.value, result.output) == ("a\ud800", "a\ufffd\n")
    assert (await python.run("raise ValueError(x)")).error.message == "ValueError: a\ufffd"


async def test_it_is_replaced_in_a_functions_error(language):
    def fail():
        raise ValueError("a\ud800")

    async with Sandbox(language, functions={"fail": fail}) as box:
        assert (await box.run("fail()")).error.message == "ValueError: a\ufffd"


async def test_it_is_replaced_in_the_code(box):
    assert (await box.run("'a\ud800'")).value == "a\ufffd"
