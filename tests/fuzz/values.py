"""Plain values go into each language, through a host function, and back."""

from sandbox import Sandbox
from tests.fuzz.properties import for_all
from tests.fuzz.strategies import LUA_VALUES, PLAIN_VALUES, exactly


def assert_comes_back_equal(language, code, value):
    received = []

    async def echo(first, value):
        received.append(value)
        return value

    with Sandbox(language, functions={"echo": echo}) as box:
        result = box.run_sync(code, inputs={"x": value})
    assert result.error is None
    assert exactly([*received, result.value]) == exactly([value, value])


@for_all(LUA_VALUES, examples=100)
def a_value_comes_back_from_lua_equal(value):
    assert_comes_back_equal("lua", "return echo(1, x)", value)


@for_all(PLAIN_VALUES, examples=100)
def a_value_comes_back_from_python_equal(value):
    assert_comes_back_equal("python", "echo(1, x)", value)
