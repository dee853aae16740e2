"""What one function returns, a snippet can hand to another, and it arrives equal."""

import dataclasses
import enum
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from typing import Literal
from uuid import UUID

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from pydantic import ConfigDict, Field, HttpUrl, create_model

from sandbox import Sandbox


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


INTEGERS = st.integers(-(2**63), 2**63 - 1)
TEXTS = st.text(max_size=8)
# Each entry is a type, and a strategy for its values.
HASHABLE = [
    (int, INTEGERS),
    (str, TEXTS),
    (date, st.dates()),
    (UUID, st.uuids()),
    (Size, st.sampled_from(Size)),
    (Level, st.sampled_from(Level)),
]
SCALARS = [
    *HASHABLE,
    (bool, st.booleans()),
    (float, st.floats(allow_nan=False)),
    (bytes, st.binary(max_size=8)),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (datetime, st.datetimes(timezones=st.sampled_from([None, UTC]))),
    (time, st.times()),
    (timedelta, st.timedeltas(timedelta(-9999), timedelta(9999))),
    (Literal["a", 1], st.sampled_from(["a", 1])),
    (IPv4Address, st.ip_addresses(v=4)),
    (HttpUrl, st.sampled_from(["https://a.test/", "http://b.test/x?y=1"]).map(HttpUrl)),
]
NAMINGS = [
    lambda name: {},
    lambda name: {"alias": name.upper()},
    lambda name: {"serialization_alias": f"{name}_out"},
    lambda name: {"validation_alias": f"{name}_in"},
]


@st.composite
def models(draw, inner):
    fields = draw(st.dictionaries(st.sampled_from("abcd"), inner, max_size=3))
    declared = {}
    for name, (hint, values) in fields.items():
        # A default takes the place of a field that is dropped, which makes the result unequal.
        default = {"default": draw(values)} if draw(st.booleans()) else {}
        declared[name] = (hint, Field(**default, **draw(st.sampled_from(NAMINGS))(name)))
    extra = draw(st.sampled_from(["ignore", "forbid"]))
    config = ConfigDict(strict=draw(st.booleans()), extra=extra)
    model = create_model("Generated", __config__=config, **declared)
    by_name = st.fixed_dictionaries({name: values for name, (_, values) in fields.items()})
    return model, by_name.map(lambda data: model.model_validate(data, by_alias=False, by_name=True))


def dataclass_of(first, second):
    pair = dataclasses.make_dataclass("Pair", [("first", first[0]), ("second", second[0])])
    return pair, st.builds(pair, first[1], second[1])


def map_of(key, item):
    return dict[key[0], item[0]], st.dictionaries(key[1], item[1], max_size=3)


def containers(inner):
    hashable = st.sampled_from(HASHABLE)
    return st.one_of(
        inner.map(lambda t: (t[0] | None, st.none() | t[1])),
        inner.map(lambda t: (list[t[0]], st.lists(t[1], max_size=3))),
        hashable.map(lambda t: (set[t[0]], st.sets(t[1], max_size=2))),
        st.builds(lambda a, b: (tuple[a[0], b[0]], st.tuples(a[1], b[1])), inner, inner),
        st.builds(map_of, hashable, inner),
        st.builds(dataclass_of, inner, inner),
        models(inner),
    )


TYPES = st.recursive(st.sampled_from(SCALARS), containers, max_leaves=6)


@pytest.mark.parametrize("language", ["lua", "python"])
@seed(20261226)
@settings(max_examples=250, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_result_that_is_handed_to_another_function_arrives_equal(language, data):
    hint, values = data.draw(models(TYPES) | TYPES)
    value, received = data.draw(values), []

    def give() -> hint:
        return value

    def take(first: int, value: hint):
        received.append(value)

    with Sandbox(language, functions={"give": give, "take": take}) as box:
        assert box.run_sync("take(1, give())").error is None
    assert received == [value]
