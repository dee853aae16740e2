"""How the types of a host function's parameters and result decide what crosses the boundary."""

import dataclasses
import enum
import itertools
import threading
from collections.abc import Iterator
from datetime import date, timedelta
from fractions import Fraction
from ipaddress import IPv4Address
from typing import Annotated

import pytest
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    Json,
    PlainSerializer,
    SecretStr,
    computed_field,
    field_serializer,
)
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from sandbox import Limits, Sandbox


@pytest.fixture
def run(language):
    """Evaluate an expression that both languages can read, with these host functions."""

    async def run(expression, **functions):
        async with Sandbox(language, functions=functions) as box:
            return await box.run(f"return {expression}" if language == "lua" else expression)

    return run


def giving(value, hint=None):
    def give():
        return value

    give.__annotations__ = {"return": hint} if hint else {}
    return give


def taking(hint, received):
    def take(value):
        received.append(value)

    take.__annotations__ = {"value": hint}
    return take


async def test_a_fields_default_applies_when_the_argument_is_left_out(run):
    def delete(name: str, confirmed: bool = Field(default=False)):
        return confirmed

    assert (await run("delete('x')", delete=delete)).value is False


async def test_a_default_factory_makes_a_new_value_for_each_call(run):
    def add(items: list[int] = Field(default_factory=list)):  # noqa: B008
        items.append(1)
        return len(items)

    assert (await run("add() + add()", add=add)).value == 2


@pytest.mark.parametrize("in_annotated", [False, True])
async def test_a_fields_constraints_apply(run, in_annotated):
    def as_default(n: int = Field(default=1, le=5)):
        return n

    def as_annotation(n: Annotated[int, Field(le=5)] = 1):
        return n

    page = as_annotation if in_annotated else as_default
    assert (await run("page() + page(5)", page=page)).value == 6
    assert "n: Input should be less than or equal to 5" in str(
        (await run("page(6)", page=page)).error
    )


async def test_a_field_with_no_default_is_required(run):
    def find(name: str = Field(description="Whom to find.")):
        return name

    assert "missing a required argument: 'name'" in str((await run("find()", find=find)).error)


class Invoice(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)
    amount_due: int


class Renamed(BaseModel):
    amount_due: int = Field(validation_alias="in", serialization_alias="out")


class Crossed(BaseModel):
    a: int = Field(alias="b")
    b: int = Field(alias="a")


class Row(TypedDict):
    amount_due: Annotated[int, Field(alias="amountDue")]


@dataclasses.dataclass
class Wallet:
    invoices: list[Invoice]


class Colour(enum.Enum):
    RED = "red"


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    colour: Colour
    day: date
    pair: tuple[int, int]
    waits: dict[int, timedelta]
    data: bytes


class Computed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    side: int

    @computed_field
    def area(self) -> int:
        return self.side**2


class Page(BaseModel):
    url: HttpUrl
    raw: Json[list[int]]


STRICT = Strict(
    colour=Colour.RED, day=date(2026, 1, 2), pair=(1, 2), waits={1: timedelta(1)}, data=b"\xff"
)
STRICT_DATA = {
    "colour": "red",
    "day": "2026-01-02",
    "pair": [1, 2],
    "waits": {1: 86400},
    "data": b"\xff",
}
CROSSINGS = {
    "an alias": (Invoice, Invoice(amountDue=5), {"amountDue": 5}),
    "two aliases": (Renamed, Renamed(**{"in": 5}), {"amount_due": 5}),
    "crossed aliases": (Crossed, Crossed(b=1, a=2), {"b": 1, "a": 2}),
    "a typed dict's alias": (Row, {"amount_due": 5}, {"amountDue": 5}),
    "a nested alias": (Wallet, Wallet([Invoice(amountDue=5)]), {"invoices": [{"amountDue": 5}]}),
    "a strict model": (Strict, STRICT, STRICT_DATA),
    "a computed field": (Computed, Computed(side=2), {"side": 2, "area": 4}),
    "a URL": (HttpUrl, HttpUrl("https://a.test/x"), "https://a.test/x"),
    "a URL and JSON in a model": (
        Page,
        Page(url="https://a.test/x", raw="[1]"),
        {"url": "https://a.test/x", "raw": [1]},
    ),
    "an address": (IPv4Address, IPv4Address("192.0.2.1"), "192.0.2.1"),
    "a fraction": (Fraction, Fraction(1, 3), "1/3"),
}


@pytest.mark.parametrize(("hint", "value", "data"), CROSSINGS.values(), ids=CROSSINGS)
async def test_a_value_has_one_form_going_out_and_coming_back(run, hint, value, data):
    received = []
    functions = {"give": giving(value, hint), "take": taking(hint, received)}
    assert (await run("give()", **functions)).value == data
    assert (await run("take(give())", **functions)).error is None
    assert received == [value]


async def test_a_model_is_still_accepted_by_its_field_names(run):
    received = []
    await run("take(give())", give=giving({"amount_due": 5}), take=taking(Invoice, received))
    assert received == [Invoice(amountDue=5)]


async def test_an_instance_of_a_subclass_keeps_its_own_fields(run):
    class Overdue(Invoice):
        days_late: int

    result = await run("give()", give=giving([Overdue(amountDue=5, daysLate=2)], list[Invoice]))
    assert result.value == [{"amountDue": 5, "daysLate": 2}]


async def test_inputs_cross_as_results_do(box, pick):
    inputs = {"x": [Invoice(amountDue=5), HttpUrl("https://a.test/")]}
    result = await box.run(pick("return x", "x"), inputs=inputs)
    assert result.value == [{"amountDue": 5}, "https://a.test/"]


async def test_custom_serializers_apply(run):
    class Event(BaseModel):
        day: date

        @field_serializer("day", when_used="json")
        def british(self, day):
            return day.strftime("%d/%m/%Y")

    cents = Annotated[int, PlainSerializer(lambda n: f"${n / 100:.2f}")]
    assert (await run("f()", f=giving(Event(day=date(2026, 1, 2))))).value == {"day": "02/01/2026"}
    assert (await run("f()", f=giving([150], list[cents]))).value == ["$1.50"]


async def test_a_strict_model_still_refuses_the_wrong_type(run):
    class Count(BaseModel):
        model_config = ConfigDict(strict=True)
        n: int

    result = await run("take(give())", give=giving({"n": "1"}), take=taking(Count, []))
    assert "value.n: Input should be a valid integer" in str(result.error)


async def test_a_secret_stays_out_and_its_mask_is_not_taken_for_it(run):
    class Login(BaseModel):
        password: SecretStr

    functions = {"give": giving(Login(password="hunter2")), "take": taking(Login, [])}
    assert (await run("give()", **functions)).value == {"password": "**********"}
    assert "secret that was withheld" in str((await run("take(give())", **functions)).error)


async def test_an_object_with_no_plain_form_is_still_refused_by_name(run):
    result = await run("f()", f=giving([threading.Lock()]))
    assert "a value of type lock is not plain data" in str(result.error)


@pytest.mark.parametrize(
    ("hint", "sent", "expected"),
    [
        (list[int], "[1, 2]", [1, 2]),
        (Invoice, '{"amountDue": 5}', Invoice(amountDue=5)),
        (Wallet, {"invoices": '["{\\"amountDue\\": 5}"]'}, Wallet([Invoice(amountDue=5)])),
        (list[int] | None, "[1]", [1]),
        (list[int] | str, "[1, 2]", "[1, 2]"),
        (list[str], ["[1]"], ["[1]"]),
    ],
)
async def test_json_text_stands_for_a_list_or_a_map_unless_text_is_valid(run, hint, sent, expected):
    received = []
    await run("take(give())", give=giving(sent), take=taking(hint, received))
    assert received == [expected]


@pytest.mark.parametrize("text", ["[1, 2", '["a"]', "1", '{"a": 1}'])
async def test_other_text_is_refused_where_a_list_is_declared(run, text):
    result = await run("take(give())", give=giving(text), take=taking(list[int], []))
    assert "bad call to take: value" in str(result.error)


async def test_a_generators_items_arrive_as_a_list(run):
    def rows(n: int) -> Iterator[Row]:
        row = {}
        for row["amount_due"] in range(n):
            yield row

    async def numbers():
        yield 1
        yield 2

    assert (await run("rows(2)", rows=rows)).value == [{"amountDue": 0}, {"amountDue": 1}]
    assert (await run("numbers()", numbers=numbers)).value == [1, 2]


async def test_a_generator_that_fails_gives_its_error_and_no_items(run):
    def pages():
        yield 1
        raise OSError("page 2 is missing")

    assert "page 2 is missing" in str((await run("pages()", pages=pages)).error)


async def test_an_endless_generator_is_closed_at_the_limit_on_a_value(run):
    closed = threading.Event()

    def pages():
        try:
            yield from itertools.repeat("x" * 2**20)
        finally:
            closed.set()

    assert "larger than the limit of 32 MB" in str((await run("pages()", pages=pages)).error)
    assert closed.is_set()


async def test_a_generator_is_closed_at_the_deadline(language):
    closed = threading.Event()

    def slow():
        try:
            while not closed.wait(0.01):
                yield 1
        finally:
            closed.set()

    async with Sandbox(language, functions={"slow": slow}, limits=Limits(timeout=0.3)) as box:
        assert (await box.run("slow()")).error.kind == "timeout"
    assert closed.wait(5)
