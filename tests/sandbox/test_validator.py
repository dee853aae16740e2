"""Our changes to pydantic's validators bound their work, and otherwise change no verdict."""

import dataclasses
import re
from collections import deque
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, JsonValue, TypeAdapter, ValidationError, model_validator

from sandbox.embedding import Mismatch, Validator


class One(BaseModel):
    a: "int | Two | One" = 0


class Two(BaseModel):
    a: "float | list[One] | Two" = 0
    b: "str | One | Two | None" = None


class Checked(BaseModel):
    a: list[int] = []

    @model_validator(mode="before")
    @classmethod
    def from_number(cls, data):
        return {"a": [data]} if isinstance(data, int) else data


@dataclasses.dataclass
class Plain:
    b: tuple[int | str, ...]


class Pair(NamedTuple):
    a: int
    b: set[str | int]


One.model_rebuild()
HINTS = [
    One | Two,
    Two | One | Plain,
    list[float] | list[int] | list[str] | deque[bool],
    dict[str, One] | One | Checked,
    Sequence[Decimal | bool] | Pair,
    Annotated[str, Field(pattern=re.compile("^A$", re.I))] | Literal[1] | frozenset[int],
    JsonValue,
]
SCALARS = st.sampled_from([None, True, 0, 1, 1.0, 1.5, "1", "a", "true"])
# An empty list is left out, because it is repaired where a map is declared.
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner)
    ),
    max_leaves=8,
)


def verdict(validate, value):
    try:
        return repr(validate(value))
    except (ValidationError, Mismatch):
        return "refused"


@pytest.mark.parametrize("hint", HINTS, ids=range(len(HINTS)))
@pytest.mark.parametrize("padding", ["", "x" * 20_000], ids=["small", "large"])
def test_a_value_becomes_what_pydantic_alone_makes_of_it(hint, padding):
    ours, theirs = Validator(tuple[hint, str]), TypeAdapter(tuple[hint, str])

    @seed(20261226)
    @settings(max_examples=100, deadline=None, database=None)
    @given(VALUES)
    def compare(value):
        value = [value, padding]
        assert verdict(ours.validate, value) == verdict(theirs.validate_python, value)

    compare()


def test_a_small_value_has_all_its_problems_named():
    with pytest.raises(Mismatch) as raised:
        Validator(list[int] | Plain).validate(["a", 1, "b"], "n")
    assert [p.path for p in raised.value.problems] == ["n.list.0", "n.list.2", "n.Plain"]


def test_a_branch_that_fits_as_it_is_wins_although_another_field_needs_a_repair():
    validator = Validator(tuple[list[int] | str, list[int]])
    assert validator.validate(["[1]", "[2]"]) == ("[1]", [2])


def test_an_iterable_can_be_read_after_the_call_has_been_validated():
    assert list(Validator(Iterable[One | set[Decimal]]).validate([{}, [1]])) == [One(), {1}]


def test_a_lone_surrogate_is_replaced_where_pydantic_cannot_read_it():
    assert Validator(list[Annotated[str, Field(max_length=5)]]).validate(["a\ud800"]) == ["a\ufffd"]


def test_json_text_past_the_limit_is_not_parsed():
    with pytest.raises(Mismatch, match="valid list"):
        Validator(list[int]).validate(f"[{'1,' * 600_000}1]")
