"""Long lists take faster paths than short ones. Each gives what the general path does."""

import datetime
import enum
import math
import random
from collections import OrderedDict

import msgspec
import pytest

from sandbox import Sandbox
from sandbox._host.base.errors import GuestLost
from sandbox._host.values import frames, plain
from sandbox._wire import bounds, values
from sandbox._wire.messages import Done
from sandbox._wire.packing import pack, unpack
from tests.sandbox.test_values import exactly, random_value


class Field(enum.StrEnum):
    ID = "id"


class Text(str):
    def __str__(self):
        return "other text"


def rows(count):
    return [{"id": n * 257, "team": f"t{n % 50}", "note": "é" * (n % 200)} for n in range(count)]


def nested(levels):
    return [nested(levels - 1)] if levels else 1


def containers_in(value):
    if isinstance(value, list | tuple | dict):
        yield id(value)
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers_in(item)


def outcome(function, *args):
    """A result's `repr`, which shows types and the order of keys, or else the error."""
    try:
        return repr(function(*args))
    except (TypeError, ValueError) as error:
        return type(error), str(error)


def assert_copied_as_item_by_item(monkeypatch, copy, value):
    in_bulk = outcome(copy, value)
    with monkeypatch.context() as patch:
        patch.setattr(values, "_LONG_LIST", math.inf)
        assert in_bulk == outcome(copy, value)
    return in_bulk


ODD_ITEMS = {
    "a scalar": None,
    "an empty map": {},
    "a tuple": (1, ("a", [b"b"]), {}),
    "a nested map": {"at": {"x": 1.0, "tags": ["a", None]}, "empty": [], "id": True},
    "a date": {"id": datetime.date(2024, 2, 29)},
    "a set": {"id": {2, 1}},
    "an enum as a key": {Field.ID: 1},
    "an enum as a value": {"id": Field.ID},
    "a subclass of text as a key": {Text("id"): 1},
    "a large integer": {"id": 2**70},
    "a lone surrogate": {"id": "\ud800"},
    "a subclass of dict": OrderedDict(id=1),
    "keys that are not text": {1: 1, None: 2},
    "a key that is too wide": {2**64: 1},
    "keys that merge": {"2024-02-29": 1, datetime.date(2024, 2, 29): 2},
    "an object": {"id": object()},
    "a long text": {"id": "x" * bounds.MB},
    "many elements": [0] * 40_000,
    "the deepest value": nested(99),
    "too deep a value": nested(100),
}


def through_bytes(value):
    return unpack(plain.pack_copy(value, dataframes=False))


@pytest.mark.parametrize(
    "to_plain", [values.to_plain, plain.to_plain, through_bytes], ids=["guest", "host", "packed"]
)
@pytest.mark.parametrize("item", ODD_ITEMS.values(), ids=ODD_ITEMS)
def test_a_bulk_copy_is_the_same_wherever_an_odd_item_is(monkeypatch, to_plain, item):
    for place in (0, 31, 32, 600):
        value = rows(600)
        value.insert(place, item)
        assert_copied_as_item_by_item(monkeypatch, to_plain, value)


@pytest.mark.parametrize("seed", range(20))
def test_a_bulk_copy_of_ragged_rows_is_the_same(monkeypatch, seed):
    rng = random.Random(seed)

    def row(depth):
        cells = [rng.choice([1, "ab", None, b"c"]) for _ in range(rng.randrange(4))]
        cells += [row(depth + 1) for _ in range(rng.randrange(3) if depth < 3 else 0)]
        rng.shuffle(cells)
        return rng.choice([cells, tuple(cells), dict(zip("abcde", cells, strict=False))])

    def copy_and_count(value):
        copier = values.Copier(False, 0)
        return copier.copy(value), copier._size, copier._elements

    value = [row(0) for _ in range(500)]
    assert isinstance(assert_copied_as_item_by_item(monkeypatch, copy_and_count, value), str)
    assert values._measure(value[:100], levels=4)


def test_a_bulk_copy_has_no_subclass_of_text():
    copy = values.to_plain([*rows(40), {Text("id"): 1}]) + values.to_plain([{"a": Text()}] * 40)
    assert {type(part) for row in copy for entry in row.items() for part in entry} == {str, int}


def test_a_bulk_copy_shares_no_list_or_map():
    value = [{"id": 1}, {"tags": [[1], {}]}, [2], 3] * 100 + [{"id": 1}] * 600 + [[1]] * 600
    copy = plain.to_plain(value)
    found = list(containers_in(copy))
    assert copy == value and len(set(found) - set(containers_in(value))) == len(found)


def test_a_bulk_copy_of_like_rows_shares_nothing_and_keeps_the_order_of_keys():
    value = [{"z": [1], "id": 1, "at": {"x": (2,)}}] * 100 + [{"id": 1, "z": [], "at": {}}] * 100
    copy = plain.to_plain(value)
    found = list(containers_in(copy))
    assert repr(copy) == repr(value).replace("(2,)", "[2]")
    assert len(set(found) - set(containers_in(value))) == len(found)


def test_a_bulk_copy_keeps_each_limit_to_its_edge(monkeypatch):
    value = [{"id": 1, "tags": ["ab", b"c"]}] * 300
    size, elements = 300 * 9, 300 * 5

    def copied(size=size, elements=elements, levels=3):
        def copy(value):
            limits = bounds.ValueLimits(size, elements)
            return values.Copier(False, levels - bounds.VALUE_DEPTH, limits=limits).copy(value)

        return assert_copied_as_item_by_item(monkeypatch, copy, value)

    assert copied() == repr(value)
    assert "larger than" in copied(size=size - 1)[1]
    assert "elements" in copied(elements=elements - 1)[1]
    assert copied(levels=2)[1] == bounds.TOO_DEEP


def test_a_cycle_in_a_long_list_is_named():
    value = rows(40)
    value[-1]["all"] = value
    with pytest.raises(ValueError, match="cycle"):
        plain.to_plain(value)


def survey(frame, max_elements):
    try:
        return frames._check_limits(frame, True, max_elements)
    except (GuestLost, LookupError):
        return None


@pytest.mark.parametrize("seed", range(4))
def test_skipping_rows_counts_cuts_and_refuses_as_reading_each_item_does(monkeypatch, seed):
    rng, accepted = random.Random(seed), 0
    kinds = [*rows(3), {"long": "x" * 300}, dict.fromkeys(range(20)), [0.5] * 17, [], {}, 2**70]
    kinds += [{"id": 2**70}, {"id": [1]}, nested(99), nested(100), nested(101)]
    monkeypatch.setattr(frames, "_STEPS_PER_PIECE", 100)
    for _ in range(300):
        value = [row for row in rng.sample(kinds, 3) for _ in range(rng.randint(1, 12))]
        frame = bytearray(msgspec.msgpack.encode(Done(msgspec.Raw(pack(value)))))
        for _ in range(rng.randint(0, 1)):
            frame[rng.randrange(len(frame))] = rng.randrange(256)
        max_elements = rng.choice([rng.randrange(200), math.inf])
        found = survey(frame, max_elements)
        with monkeypatch.context() as patch:
            patch.setattr(frames, "_MANY_ROWS", math.inf)
            assert found == survey(frame, max_elements)
        accepted += found is not None
    assert 30 < accepted < 270


def test_rows_count_towards_the_limit_on_depth_in_a_frame():
    assert survey(b"\x91" * 100 + pack([[1]] * 9), math.inf)
    assert not survey(b"\x91" * 101 + pack([[1]] * 9), math.inf)


async def test_rows_of_many_shapes_cross_unchanged(box, language):
    rng = random.Random(0)
    numbers = [0, 127, 128, 255, 256, 65_535, 65_536, -1, 2**63 - 1, 1.0, -0.0, None, False]
    value = rows(2000) + [{"n": number, "id": 1} for number in numbers]
    value += [dict.fromkeys(rng.sample("abcdefghijklmnopqrst", n % 20), n) for n in range(2000)]
    value += [{"k" * 101: "v" * 101}, {b"\xff": b"\xfe"}, {"id": b"\xfe"}, {}, [], {1: 1}] * 2
    value += [random_value(rng, language, depth=2) for _ in range(200)]
    for each in (value, value[::-1]):
        assert exactly((await box.run("x", inputs={"x": each})).value) == exactly(each)


LUA_ROWS = [
    "{id = 1}",
    "{id = 1.0, team = 'a', z = {id = 2, team = {}}}",
    "{id = 1, team = json.null}",
    "{id = 1, team = 'a', 'first'}",
    "{'a', 'b'}",
    "{}",
    "json.null",
    "json.decode('{}')",
    """json.decode('{"id": 1, "team": null}')""",
    "setmetatable({id = 1}, {__index = error, __len = error, __pairs = error})",
    "Tools",
    "setmetatable(Tools, nil)",
    "{id = 1, team = Tools.echo}",
    "{id = 1, team = print}",
    "{id = 1, [{}] = 1}",
    "(function() local t = {id = 1}; t.team = t; return t end)()",
    "(function() local t = {id = 1}; t.team = {list}; return t end)()",
    "list",
    *(
        f"(function() local t = 1; for i = 1, {levels} do t = {{id = t}} end; return t end)()"
        for levels in (99, 100)
    ),
]


@pytest.mark.parametrize("row", LUA_ROWS)
async def test_a_lua_row_is_the_same_in_a_long_list_as_in_a_short_one(row):
    code = f"""
        local list = {{}}
        for i = 1, before do list[i] = {{id = i, team = 'a'}} end
        list[before + 1] = {row}
        return Tools.echo(list)
    """
    outcomes = []
    for before in (0, 100):
        async with Sandbox("lua", functions={"Tools": {"echo": lambda x: repr(x[-1])}}) as box:
            result = await box.run(code, inputs={"before": before})
            outcomes.append(result.value or result.error.message)
    assert outcomes[0] == outcomes[1]


async def test_lua_rows_keep_each_limit_on_a_value(lua):
    async def error_of(row, count, levels=0):
        result = await lua.run(f"""
            local row, list = {row}, {{}}
            for i = 1, {count} do list[i] = row end
            for i = 1, {levels} do list = {{list}} end
            return list
        """)
        return result.error and result.error.message

    wide = "{" + ", ".join(f"k{n} = 1" for n in range(99)) + "}"
    assert await error_of(wide, 20_000) is None
    assert "2,000,000 elements" in await error_of(wide, 20_001)
    assert "32 MB" in await error_of("{[('k'):rep(100)] = ('v'):rep(100)}", 900_000)
    assert await error_of("{id = 1}", 40, levels=98) is None
    assert "100 levels" in await error_of("{id = 1}", 40, levels=99)
