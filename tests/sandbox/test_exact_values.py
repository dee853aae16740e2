"""`Exact` and `Marker`, with which dates and decimals keep their types."""

import zoneinfo
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pandas as pd
import pytest
import tzdata

from sandbox import Sandbox
from sandbox._host.base.errors import GuestLost
from sandbox._host.values import frames
from sandbox.embedding import (
    Exact,
    Interface,
    Marker,
    Session,
    SuspendCall,
    Suspended,
    pack,
    pack_inputs,
    unpack,
)


@pytest.mark.parametrize(
    "token",
    [
        b"",
        b"?True",
        b"d2024-13-01",
        b"d\xff",
        b"n" + b"1" * 10_001,
        b"e" + b"9" * 30,
        b"m2024-01-01T00:00+00:00 ../UTC",
        b"m2024-01-01T00:00+00:00 zoneinfo:../UTC",
        b"m2024-01-01T00:00+00:00 dateutil:/no/such/file",
        b"m2024-01-01T00:00+00:00 Europe",
        b"t00:00 No/Where",
        b"t00:00 fixed:86400000000",
        b"N1 O",
        b"N1 M8[0s]",
        b"M1 0s",
        b"P1 nonsense",
    ],
    ids=lambda token: repr(token[:50]),
)
def test_a_marked_value_that_is_not_valid_is_an_error(token):
    marker = Marker()
    with pytest.raises(ValueError, match="is not valid"):
        marker.restore([{"a": marker.prefix + token}])


@pytest.mark.parametrize(("keys", "cause"), [([b"nsNaN"], "hashed"), ([b"n1", b"n1.0"], "equal")])
def test_keys_that_no_map_could_have_are_an_error(keys, cause):
    marker = Marker()
    with pytest.raises(ValueError, match=cause):
        marker.restore({marker.prefix + key: 1 for key in keys})


async def test_only_the_host_may_send_an_exact_input():
    packed = pack_inputs({"x": Exact(date(2024, 1, 2))})["x"]
    assert unpack(packed) == date(2024, 1, 2)
    with pytest.raises(GuestLost, match="not plain data"):
        await frames.decode(b"\x92" + pack("Done") + packed, dataframes=True)


def test_a_value_of_pandas_needs_a_sandbox_that_has_pandas():
    with pytest.raises(TypeError, match=r"Timestamp of pandas .* only with dataframes=True"):
        pack_inputs({"x": Exact([pd.Timestamp(0)])})


def test_a_zone_that_only_the_host_has_is_refused(tmp_path):
    (tmp_path / "Atlantis").write_bytes(
        Path(tzdata.__file__).with_name("zoneinfo").joinpath("UTC").read_bytes()
    )
    before = zoneinfo.TZPATH
    zoneinfo.reset_tzpath([tmp_path])
    try:
        with pytest.raises(ValueError, match="'Atlantis' is not the IANA name"):
            pack_inputs({"x": Exact(time(1, tzinfo=ZoneInfo("Atlantis")))})
    finally:
        zoneinfo.reset_tzpath(before)


async def test_a_run_that_is_replayed_still_has_its_exact_input_and_value():
    class Handler:
        interface = Interface({"wait": None})
        is_ready = False

        async def call(self, call):
            if not self.is_ready:
                raise SuspendCall

        async def on_answered(self, number):
            pass

        def on_kill(self):
            pass

    session, handler, marker = Session("python"), Handler(), Marker()
    try:
        with pytest.raises(Suspended):
            await session.run(
                "wait(); x * 2", handler, {"x": Exact(Decimal("1.10"))}, marker=marker
            )
        await session.park()
        await session.evict()
        handler.is_ready = True
        result = await session.continue_run(handler)
        assert result.replaced and repr(marker.restore(result.value)) == "Decimal('2.20')"
        assert (await session.run("x", handler)).value == "1.10"
    finally:
        await session.close()


async def test_a_frames_cells_keep_their_folds_and_zones_too():
    oslo = ZoneInfo("Europe/Oslo")
    cells = [
        datetime(2024, 1, 2, fold=1),
        datetime(2024, 3, 31, 2, 30, tzinfo=oslo),
        datetime(2024, 1, 2, tzinfo=timezone(timedelta(hours=1), "CET")),
        time(3, tzinfo=oslo),
    ]
    async with Sandbox("python", dataframes=True) as box:
        result = await box.run("x", inputs={"x": pd.Series(cells, dtype=object)})
    assert repr(list(result.value)) == repr(cells)
