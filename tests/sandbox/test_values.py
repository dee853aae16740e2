import dataclasses
import datetime
import decimal
import enum
import random
import uuid

import numpy
import pandas
import pytest
from pydantic import BaseModel

from sandbox import Sandbox

TEXTS = ["", "a", "naïve 東京 🚀", "\0", "x" * 31, "x" * 32, "y" * 300, "z" * 70_000, "1"]
INTEGERS = [0, 1, -1, -32, -33, 127, 128, 255, 256, 2**16, 2**32, -(2**31) - 1, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 2.0, 0.1, 1e308, 5e-324, float("inf"), float("nan")]


def random_value(rng, language, depth=0):
    scalars = [None, True, False, *TEXTS, *INTEGERS, *FLOATS, b"\xff\0", b"\xc3" * 300]
    keys = [*TEXTS, 1, 2, 3, -5, 0.5, b"\xfe", False]
    if language == "python":
        scalars += [2**64, -(10**40), "\ud800", b"valid text"]
        keys += [None, "\udfff"]
    size = rng.choice([0, 1, 2, 3, 17] if depth < 2 else [0, 1, 2])
    match rng.choice(["list", "map", "scalar"] if depth < 4 else ["scalar"]):
        case "list":
            return [random_value(rng, language, depth + 1) for _ in range(size)]
        case "map":
            return {rng.choice(keys): random_value(rng, language, depth + 1) for _ in range(size)}
    return rng.choice(scalars)


def exactly(value):
    """A form of `value` whose equality compares types too, and ignores the order of a map."""
    if isinstance(value, dict):
        return {ascii(key): exactly(item) for key, item in value.items()}
    return [exactly(item) for item in value] if isinstance(value, list) else ascii(value)


@pytest.mark.parametrize("seed", range(5))
async def test_random_values_cross_unchanged_by_every_route_and_through_a_restore(language, seed):
    rng, seen = random.Random(seed), []

    async def relay(value, _):
        seen.append(value)
        return value

    async with Sandbox(language, functions={"relay": relay}) as box:
        for turn in range(40):
            value = random_value(rng, language)
            result = await box.run("relay(x, 0)", inputs={"x": value})
            assert result.error is None
            assert exactly(result.value) == exactly(seen.pop()) == exactly(value)
            if turn % 10 == 0:
                bomb = "('x'):rep(2^30 // 1)" if language == "lua" else "'x' * 2**30"
                assert (await box.run(bomb)).error.kind == "memory"
                assert exactly((await box.run("x")).value) == exactly(value)


class Colour(enum.Enum):
    RED = "red"


class Model(BaseModel):
    when: datetime.date
    colour: Colour


@dataclasses.dataclass
class Point:
    xy: tuple


@pytest.mark.parametrize(
    ("value", "form"),
    [
        (Model(when="2024-02-29", colour="red"), {"when": "2024-02-29", "colour": "red"}),
        (Point((1, 2.0)), {"xy": [1, 2.0]}),
        ({3, 1, 2}, [1, 2, 3]),
        (enum.IntEnum("Rank", "LOW").LOW, 1),
        (datetime.datetime(2024, 1, 2, 3, 4, tzinfo=datetime.UTC), "2024-01-02T03:04:00+00:00"),
        (pandas.NaT, None),
        (decimal.Decimal("1.10"), "1.10"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (numpy.array([[1, 2]]), [[1, 2]]),
        ([numpy.float64(2), numpy.int8(3), numpy.bool_(True)], [2.0, 3, True]),
        (numpy.datetime64("2024-01-02T00:00:00.000000001"), "2024-01-02T00:00:00.000000001"),
    ],
)
async def test_richer_objects_cross_as_their_plain_form(box, value, form):
    assert exactly((await box.run("x", inputs={"x": value})).value) == exactly(form)


async def test_any_other_object_as_a_snippets_value_is_its_repr(python, lua):
    code = "class A:\n def __repr__(self): return '<A>'\n[A(), {(1, 2): 3}]"
    assert (await python.run(code)).value == ["<A>", {"(1, 2)": 3}]
    assert (await lua.run("print")).value.startswith("function: ")


@pytest.mark.parametrize("value", [2**63, -(2**63) - 1, [2**200]], ids=range(3))
async def test_what_lua_cannot_hold_is_an_error(lua, value):
    assert "does not fit in Lua" in (await lua.run("x", inputs={"x": value})).error.message


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("{}", []),
        ("{[2] = 'b', [1] = 'a'}", ["a", "b"]),
        ("{1, nil, 3}", {1: 1, 3: 3}),
        ("{'a', n = 1}", {1: "a", "n": 1}),
        ("{[0] = 'a'}", {0: "a"}),
        ("numbered", {1: "a"}),
        ("numbered[1] = nil; return numbered", {}),
        ("'\\xff'", b"\xff"),
        ('json.decode(\'{"a": {}, "b": [null, 1.0]}\')', {"a": {}, "b": [None, 1.0]}),
        ("json.encode{b = {}, a = 'é'}", '{"a":"é","b":[]}'),
    ],
)
async def test_a_lua_table_is_a_list_or_a_map(lua, code, value):
    assert exactly((await lua.run(code, inputs={"numbered": {1: "a"}})).value) == exactly(value)


async def test_one_object_twice_is_two_copies_and_a_cycle_is_an_error(box, pick):
    shared = [1]
    change = pick("x[1][1] = 2; return {x[1], x[1], x[2]}", "x[0][0] = 2\n[x[0], x[0], x[1]]")
    first, second, third = (await box.run(change, inputs={"x": [shared, shared]})).value
    assert (first, second, third) == ([2], [2], [1]) and first is not second
    cycle = pick("t = {}; t[1] = t; return t", "t = []; t.append(t); t")
    assert "cycle" in (await box.run(cycle)).error.message
    shared.append(shared)
    with pytest.raises(ValueError, match="cycle"):
        await box.run("1", inputs={"x": shared})


async def test_each_limit_on_a_value_holds_at_its_edge_and_is_named(language, pick):
    nest = pick("v = 1; for i = 1, %d do v = {v} end\n", "v = 1\nfor i in range(%d): v = [v]\n")
    many = pick("local t = {}; for i = 1, %d do t[i] = 1 end; return t", "[1] * %d")
    text = pick("('x'):rep(%d)", "'x' * %d")
    echo = pick("return echo(v, 0)", "echo(v, 0)")
    async with Sandbox(language, functions={"echo": lambda value, _: value}) as box:
        for code, limit, name in (
            (nest + "v", 100, "100 levels"),
            (nest + echo, 100, "100 levels"),
            (many, 2_000_000, "2,000,000 elements"),
            # Five bytes of the limit go to the header, which gives the type and the length.
            (text, 32 * 2**20 - 5, "32 MB"),
        ):
            assert (await box.run(code % limit)).error is None
            assert name in (await box.run(code % (limit + 1))).error.message


async def test_keys_that_would_merge_are_an_error(box, pick):
    code = pick("{'a', [true] = 'b'}", "import decimal; {'1': 'a', decimal.Decimal(1): 'b'}")
    assert "two keys" in (await box.run(code)).error.message
