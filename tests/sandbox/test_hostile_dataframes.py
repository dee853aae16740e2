"""The host checks the bytes of a DataFrame in full, and builds nothing that they could abuse."""

import json
import random
import time
from contextlib import suppress

import msgspec
import pytest

from orchestrator._records.text import as_json
from sandbox import Sandbox
from sandbox._host.base.errors import GuestLost
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.values import frames
from sandbox._wire.messages import LENGTH, Done, Saved, frame
from sandbox._wire.packing import DATAFRAME, pack
from sandbox.embedding import size_of, to_plain
from tests.dataframes import SAMPLES, np, pa, pd
from tests.sandbox.test_lying_guest import SEND


def block(data):
    return LENGTH.pack(len(data)) + bytes(data)


def header(kind, count, *options):
    return block(msgspec.msgpack.encode([kind, count, options]))


def batch(array, metadata=None, **options):
    table, sink = pa.record_batch([array], names=[""]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_batch(table, custom_metadata=metadata)
    return block(list(pa.ipc.MessageReader.open_stream(sink.getvalue()))[-1].serialize())


def numbers(*values):
    array = pa.array(values, pa.int64())
    return header("ndarray", len(values), "<i8", len(values)) + batch(array)


def cells(*tokens, count=1):
    return header("ndarray", count, "|O", count) + batch(pa.array(tokens, pa.large_binary()))


def rows(count):
    return header("RangeIndex", 1, 0, count, 1) + cells(b"0")


def labels(column):
    return header("Index", 2, None) + cells(b"0") + column


def series(column, count=1):
    return header("Series", 3) + cells(b"0") + rows(count) + column


def arrow(name, count, data):
    return series(header("arrow", 1) + header("ChunkedArray", count, name) + data, count)


def text(offsets, data):
    buffers = [None, pa.py_buffer(np.array([0, len(data)], "i4")), pa.py_buffer(data)]
    honest = batch(pa.Array.from_buffers(pa.string(), 1, buffers))
    old, new = (np.array(pair, "i4").tobytes() for pair in ([0, len(data)], offsets))
    return arrow("string", 1, new.join(honest.rsplit(old, 1)))


def categories(known, codes):
    return series(header("category", 2, False) + known + numbers(*codes), len(codes))


def message(payload):
    return frame(Done(msgspec.msgpack.Ext(DATAFRAME, payload)))


async def decoded(payload, memory=None):
    return (await frames.decode(message(payload)[4:], memory, dataframes=True)).value


ZEROS = pa.array(np.zeros(100_000, "i8"))
LIES = {
    "compression": arrow("int64", 100_000, batch(ZEROS, compression="zstd")),
    "custom metadata": arrow("int64", 100_000, batch(ZEROS, {"a": "b"})),
    "an old version": arrow(
        "int64", 100_000, batch(ZEROS, metadata_version=pa.ipc.MetadataVersion.V4)
    ),
    "rows that take no space": arrow("null", 10**8, batch(pa.nulls(10**8))),
    "views": arrow("string_view", 1, batch(pa.array(["a"], pa.string_view()))),
    "an extension type": arrow("extension<pandas.period>", 1, batch(ZEROS[:1])),
    "a buffer that is too short": arrow("int64", 100, batch(pa.array([1] * 100, pa.int8()))),
    "an offset past the end": text([0, 10**6], b"abc"),
    "text that is not UTF-8": text([0, 3], b"a\xffc"),
    "more cells than bytes": header("ndarray", 10**8, "<i8", 10**8) + batch(ZEROS[:1]),
    "a huge empty shape": header("ndarray", 0, "<i8", 10**12, 0),
    "pointers as a dtype": header("ndarray", 1, "O,", 1) + batch(ZEROS[:1]),
    "a boolean of 2": header("ndarray", 1, "|b1", 1) + batch(pa.array([2], pa.int8())),
    "no such character": header("ndarray", 1, "<U1", 1) + batch(pa.array([-1], pa.int32())),
    "a code past its categories": categories(labels(numbers(5)), [1]),
    "equal categories": categories(labels(numbers(5, 6, 5)), [0]),
    "a range as categories": categories(rows(10**8), [0]),
    "a path as a time zone": cells(b"M0 s dateutil//etc/localtime"),
    "a path as a library's zone": cells(b"M0 s dateutil:/etc/localtime"),
    "numbers as strings": series(
        header("string", 1, True) + header("ChunkedArray", 1, "int64") + batch(ZEROS[:1])
    ),
    "a column of another length": series(numbers(1, 2)),
    "a Series as a column": series(series(numbers(1))),
    "deep nesting of parts": header("Series", 1) * 5000,
    "deep nesting of cells": cells(*[b"[1"] * 2000, b"0"),
    "a huge list": cells(b"[999999999999"),
    "a big integer as a key": cells(b"{1", b"i" + b"f" * 30, b"0"),
    "fixed-width text as a column": series(header("ndarray", 1, "|S8", 1) + batch(ZEROS[:1])),
    "an index alone": rows(1),
    "trailing bytes": numbers(1) + b"\0",
}


async def test_the_same_parts_are_accepted_when_they_are_honest():
    assert (await decoded(arrow("int64", 100_000, batch(ZEROS)))).sum() == 0
    assert (await decoded(text([0, 3], b"abc"))).tolist() == ["abc"]
    assert (await decoded(categories(labels(numbers(5, 6)), [1]))).tolist() == [6]
    assert (await decoded(cells(b"{1", b"if", b"M0 s Europe/Oslo")))[0][15].hour == 1


@pytest.mark.parametrize("lie", LIES)
async def test_a_forged_dataframe_is_a_violation(lie):
    with pytest.raises(GuestLost, match="a malformed DataFrame"):
        await decoded(LIES[lie])


@pytest.mark.parametrize(
    ("dataframes", "lie"),
    [
        (True, message(LIES["compression"])),
        (True, frame(Done(saved=Saved(b"", [], [], {"d" + "0" * 64: None})))),
        (False, message(numbers(1))),
    ],
    ids=["forged", "a key that was never sent", "without the setting"],
)
async def test_a_guest_that_sends_one_is_killed_and_its_variables_stay(dataframes, lie):
    async with Sandbox("python", allow_imports=["os"], dataframes=dataframes) as box:
        await box.run("kept = 1")
        result = await box.run(SEND + "send(lie); time.sleep(9)", inputs={"lie": lie})
        assert (result.error.kind, (await box.run("kept")).value) == ("crashed", 1)


async def test_python_objects_count_for_the_memory_that_they_take():
    payload = pack(pd.Series([set() for _ in range(50_000)]))[6:]
    assert len(payload) < 2**20
    with pytest.raises(MemoryRefused):
        await decoded(payload, MemoryAccount(limit=8 * 2**20))


async def test_categories_that_share_a_hash_in_pandas_take_no_quadratic_time():
    high = np.arange(200_000, dtype="u8") << np.uint64(33)
    low = high >> np.uint64(33)
    for _ in range(3):  # this undoes the mixing in pandas' hash of a 64-bit integer
        low = ((high >> np.uint64(33)) ^ (low << np.uint64(11))) & np.uint64(2**32 - 1)
    started = time.process_time()
    column = await decoded(categories(labels(numbers(*(high | low).tolist())), [3]))
    assert len(column.cat.categories) == 200_000 and time.process_time() - started < 5


def test_one_long_label_on_every_row_is_refused_before_it_is_copied_for_each():
    column = pd.Categorical.from_codes(np.zeros(100_000, "i1"), ["x" * 10**7])
    for value in (
        pd.DataFrame({"a": column}),
        pd.Series(1, pd.MultiIndex.from_arrays([column] * 2)),
    ):
        with pytest.raises(ValueError, match="limit of 32 MB"):
            to_plain(value)


@pytest.mark.parametrize("seed", range(2))
async def test_damaged_bytes_give_a_usable_dataframe_or_a_violation(seed):
    rng, accepted = random.Random(seed), 0
    payloads = [pack(value)[6:] for name, value in SAMPLES.items() if name not in ("long", "wide")]
    for _ in range(500):
        payload = bytearray(rng.choice(payloads))
        for _ in range(rng.randint(1, 3)):
            payload[rng.randrange(len(payload))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        try:
            value = await decoded(bytes(payload))
        except GuestLost:
            continue
        accepted += 1
        assert json.loads(as_json(value))["shape"] == list(value.shape) and size_of(value) >= 0
        for send_on in (to_plain, pack):
            with suppress(TypeError, ValueError):  # the callers of these expect no other error
                send_on(value)
    assert 30 < accepted < 470
