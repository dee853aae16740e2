"""Neither a value's size nor a cut inside a character changes whether its type takes it."""

import collections
import datetime
import enum
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from pydantic import BaseModel, Field, JsonValue, OnErrorOmit, StrictStr, TypeAdapter

from sandbox import Sandbox
from sandbox.embedding import Validator


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int = 7


class Note(BaseModel):
    text: str = "none"
    raw: bytes = b""


FITTING = [
    (tuple[int, Annotated[str, Field(default="none")]], [1]),
    (tuple[Annotated[list[int], Field(default_factory=list)]], []),
    (list[OnErrorOmit[int]], [1, "x", 2]),
    (dict[str, OnErrorOmit[int]], {"a": 1, "b": "x"}),
    (list[int | str | float], ["1", 1, 1.0]),
    (list[int] | list[str], ["1"]),
    (list[Point], [[1], [1, 2]]),
    (list[Note | None], [{}, None]),
    (set[Colour], ["red"]),
    (tuple[datetime.date, ...], ["2020-01-02"]),
    (Sequence[Literal["a"]], ["a"]),
    (Mapping[int, Any], {"1": [2]}),
    (collections.deque[int], [1]),
    (collections.Counter[str], {"a": 1}),
    (JsonValue, {"a": [1, None]}),
]


@pytest.mark.parametrize("size", [3, 3000])
@pytest.mark.parametrize(("hint", "value"), FITTING, ids=str)
def test_a_type_takes_what_pydantic_takes_at_any_size(hint, value, size):
    whole, data = tuple[list[int], hint], [[0] * size, value]
    assert repr(Validator(whole).validate(data)) == repr(TypeAdapter(whole).validate_python(data))


CUT = "local s = ('東京都'):sub(1, 7)\n"


@pytest.mark.parametrize("count", [1, 2000])
async def test_cut_text_is_text_where_text_is_declared_and_bytes_elsewhere(count):
    got = []

    def keep(title: StrictStr, notes: list[Note] | None, untyped):
        got.extend([title, notes[-1].text, notes[-1].raw, untyped])

    notes = f"local notes = {{}} for i = 1, {count} do notes[i] = {{text = s, raw = s}} end\n"
    async with Sandbox("lua", functions={"keep": keep}) as box:
        assert not (await box.run(f"{CUT}{notes}keep(s, notes, s)")).error
        binary = await box.run(r"keep('\255\0', {}, 1)")
    assert got == ["東京\ufffd", "東京\ufffd", "東京都".encode()[:7], "東京都".encode()[:7]]
    assert "title" in binary.error.message


async def test_cut_text_can_be_printed_raised_and_written_as_json():
    async with Sandbox("lua") as box:
        assert (await box.run(f"{CUT}print(s)")).output == "東京\ufffd\n"
        assert "東京\ufffd" in (await box.run(f"{CUT}print({{s}})")).output
        assert "東京\ufffd" in (await box.run(f"{CUT}error(s)")).error.message
        assert (
            await box.run(f"{CUT}return json.decode(json.encode({{s}}))[1]")
        ).value == "東京\ufffd"
