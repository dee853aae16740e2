"""Writes dates, times, durations and decimals as text, and builds them again from hostile text.

pandas and numpy are imported only to build one of their own values.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple

from sandbox._wire.dataframes.objects import is_instance
from sandbox._wire.dataframes.zones import zone_info, zone_name, zone_named
from sandbox._wire.pacing import imported

LONGEST = 10_000
"""The most characters that one value's text may have."""
_FOLD = " fold"
_NUMPY_TIME = re.compile(r"[mM]8(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?", re.ASCII)


class Scalar(NamedTuple):
    code: bytes
    write: Callable[[Any], str]
    read: Callable[[str], Any]


def _write_zone(zone: Any) -> str:
    """Name a zone as a column's is named, unless that would lose its class, name or seconds."""
    if is_instance(zone, "zoneinfo", "ZoneInfo") and zone.key:
        return "zoneinfo:UTC" if zone.key == "UTC" else str(zone.key)
    if type(zone) is not timezone:
        return zone_name(zone)
    offset, *name = zone.__getinitargs__()  # type: ignore[attr-defined]
    if name or offset % timedelta(minutes=1):
        return ":".join(["fixed", _write_timedelta(offset), *(n.encode().hex() for n in name)])
    return str(timezone(offset)).removeprefix("UTC") or "UTC"


def _read_zone(text: str) -> tzinfo:
    kind, *parts = text.split(":")
    if kind == "fixed":
        return timezone(_read_timedelta(parts[0]), *(bytes.fromhex(n).decode() for n in parts[1:]))
    return zone_info(*parts) if kind == "zoneinfo" else zone_named(text)


def _write_datetime(value: datetime) -> str:
    zone = f" {_write_zone(value.tzinfo)}" if value.tzinfo else ""
    return value.isoformat() + zone + _FOLD * value.fold


def _read_datetime(text: str) -> datetime:
    moment, _, zone = text.removesuffix(_FOLD).partition(" ")
    value = datetime.fromisoformat(moment)
    if text.endswith(_FOLD):
        value = value.replace(fold=1)
    if not zone:
        return value
    local = value.replace(tzinfo=_read_zone(zone))  # converting would move a time that it skips
    if local.utcoffset() != value.utcoffset():
        # The zone is pytz's, or the two sides have different rules for it. The instant is kept,
        # except for `datetime.min` and `max`, which cannot move.
        with suppress(OverflowError):
            return value.astimezone(local.tzinfo)
    return local


def _write_time(value: time) -> str:
    is_standard = type(value.tzinfo) is timezone or getattr(value.tzinfo, "key", None)
    zone = f" {_write_zone(value.tzinfo)}" if is_standard else ""
    return value.isoformat() + zone + _FOLD * value.fold


def _read_time(text: str) -> time:
    clock, _, zone = text.removesuffix(_FOLD).partition(" ")
    value = time.fromisoformat(clock).replace(fold=text.endswith(_FOLD))
    return value.replace(tzinfo=_read_zone(zone)) if zone else value


def _write_timedelta(value: timedelta) -> str:
    return str(value // timedelta.resolution)


def _read_timedelta(text: str) -> timedelta:
    return int(text) * timedelta.resolution


def _write_pandas_time(value: Any) -> str:
    zone = f" {_write_zone(value.tz)}" if getattr(value, "tz", None) else ""
    return f"{value.asm8.view('i8')} {value.unit}{zone}"


def _read_timestamp(text: str) -> Any:
    count, unit, *zone = text.split()
    value = imported("pandas").Timestamp(_read_numpy_time(f"{count} M8[{unit}]"))
    return value.tz_localize(UTC).tz_convert(_read_zone(*zone)) if zone else value


def _read_pandas_timedelta(text: str) -> Any:
    count, unit = text.split()
    return imported("pandas").Timedelta(_read_numpy_time(f"{count} m8[{unit}]"))


def _read_period(text: str) -> Any:
    ordinal, frequency = text.split()
    return imported("pandas").Period(ordinal=int(ordinal), freq=frequency)


def _write_numpy_time(value: Any) -> str:
    return f"{value.view('i8')} {value.dtype.str[1:]}"


def _read_numpy_time(text: str) -> Any:
    count, dtype = text.split()
    if not _NUMPY_TIME.fullmatch(dtype):
        raise ValueError("a unit of time is not known")
    return imported("numpy").int64(int(count)).view(dtype)


# Saved variables hold these codes, so each must keep its meaning. `cells` has more.
STANDARD: dict[type, Scalar] = {
    Decimal: Scalar(b"n", str, Decimal),
    date: Scalar(b"d", date.isoformat, date.fromisoformat),
    time: Scalar(b"t", _write_time, _read_time),
    datetime: Scalar(b"m", _write_datetime, _read_datetime),
    timedelta: Scalar(b"e", _write_timedelta, _read_timedelta),
}
OF_PANDAS = {
    "Timestamp": Scalar(b"M", _write_pandas_time, _read_timestamp),
    "Timedelta": Scalar(b"E", _write_pandas_time, _read_pandas_timedelta),
    "Period": Scalar(b"P", lambda value: f"{value.ordinal} {value.freqstr}", _read_period),
}
NOT_A_TIME = Scalar(b"2", lambda _: "", lambda _: imported("pandas").NaT)
OF_NUMPY = Scalar(b"N", _write_numpy_time, _read_numpy_time)
READERS = {
    each.code: each.read for each in (*STANDARD.values(), *OF_PANDAS.values(), NOT_A_TIME, OF_NUMPY)
}


def scalar_for(value: object) -> Scalar | None:
    """Find how to write a value. One of a subclass is written as one of its base class."""
    if scalar := STANDARD.get(type(value)):
        return scalar
    if is_instance(value, "pandas.api.typing", "NaTType"):
        return NOT_A_TIME
    if is_instance(value, "numpy", "datetime64") or is_instance(value, "numpy", "timedelta64"):
        return OF_NUMPY
    for name, scalar in OF_PANDAS.items():
        if is_instance(value, "pandas", name):
            return scalar
    return next((STANDARD[base] for base in type(value).__mro__ if base in STANDARD), None)
