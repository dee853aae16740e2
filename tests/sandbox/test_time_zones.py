"""A sandbox's local time is that of its `timezone`."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from sandbox import Sandbox
from sandbox.embedding import Suspended
from tests.recording import Recorder
from tests.sandbox.test_packages import installed

FORMAT = "%Y-%m-%d %H:%M %z"
MOMENTS = [0, 1_705_000_000, 1_720_000_000, 2_540_000_000]


@pytest.fixture
def offset(pick):
    return pick("return os.date('%z', 0)", "import time; time.strftime('%z', time.localtime(0))")


@pytest.mark.parametrize(
    "zone",
    ["UTC", "Europe/Dublin", "Australia/Lord_Howe", "America/Argentina/ComodRivadavia", "EST5EDT"],
)
async def test_local_time_follows_the_rules_of_the_zone_in_both_directions(language, pick, zone):
    code = pick(
        "return {os.date(format, at), os.time(os.date('*t', at))}",
        "from datetime import datetime\nlocal = datetime.fromtimestamp(at)\n"
        "[local.astimezone().strftime(format), local.timestamp()]",
    )
    async with Sandbox(language, timezone=zone) as box:
        for at in MOMENTS:
            result = await box.run(code, inputs={"at": at, "format": FORMAT})
            assert result.value == [datetime.fromtimestamp(at, ZoneInfo(zone)).strftime(FORMAT), at]


async def test_sandboxes_keep_their_own_zones_through_a_kill_and_a_dump(language, pick, offset):
    async with Sandbox(language, timezone="Asia/Tokyo") as tokyo, Sandbox(language) as plain:
        killed = await tokyo.run(pick("while true do end", "while True: pass"), timeout=0.1)
        assert killed.error.kind == "timeout"
        assert [(await box.run(offset)).value for box in (tokyo, plain)] == ["+0900", "+0000"]
        state = await tokyo.dump()
    for options, expected in (({}, "+0900"), ({"timezone": "UTC"}, "+0000")):
        async with Sandbox(language, state=state, files={}, **options) as box:
            assert (await box.run(offset)).value == expected


async def test_a_replay_has_the_zone_and_stops_if_another_one_changes_a_call(sessions, pick):
    code = pick("return ask(os.date('%H:%M %z'))", "import time; ask(time.strftime('%H:%M %z'))")
    first = sessions.new(timezone="Asia/Kolkata")
    with pytest.raises(Suspended):
        await first.run(code, Recorder())
    same = await sessions.copy(first, timezone="Asia/Kolkata").continue_run(Recorder())
    assert same.value.endswith("+0530")
    assert (await sessions.copy(first).continue_run(Recorder())).error.kind == "crashed"


async def test_the_present_is_local_in_python_and_its_packages():
    code = """
import datetime, duckdb, os, pandas as pd
utc = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
hours = [round((now - utc).total_seconds() / 3600)
         for now in (datetime.datetime.now(), pd.Timestamp.now())]
hours, duckdb.sql("select current_setting('TimeZone')").fetchall()[0][0], dict(os.environ)
"""
    packages = installed("duckdb", "pandas")
    async with Sandbox("python", allow_imports=packages, timezone="Asia/Tokyo") as box:
        assert (await box.run(code)).value == [[9, 9], "Asia/Tokyo", {}]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("Tokyo", "Did you mean 'Asia/Tokyo'"),
        ("europe/oslo", "Did you mean 'Europe/Oslo'"),
        ("GMT+2", "One is"),
        ("../zones", "One is"),
        ("", "One is"),
    ],
)
def test_a_name_that_is_no_zone_is_refused(name, advice):
    with pytest.raises(ValueError, match=f"is not the IANA name of a time zone. {advice}"):
        Sandbox(timezone=name)


def test_a_zone_that_is_not_text_is_refused():
    with pytest.raises(TypeError, match="timezone must be a name"):
        Sandbox(timezone=ZoneInfo("UTC"))
