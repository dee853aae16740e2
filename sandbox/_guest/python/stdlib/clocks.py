"""Makes the functions of `time` and `datetime` that read a clock read it from the tape."""

import ctypes
import gc
import operator
import sys
import time
import warnings
from collections.abc import Callable
from datetime import UTC, date, datetime, tzinfo
from functools import wraps
from typing import Any

from sandbox._guest.python.stdlib.native_functions import replace_functions
from sandbox._guest.tape import SteadyClock, Tape

_NANOSECONDS = 10**9
_LONGEST_SLEEP = 2**63 // _NANOSECONDS
_UTCNOW_IS_DEPRECATED = (
    "datetime.datetime.utcnow() is deprecated and scheduled for removal in a future version. Use "
    "timezone-aware objects to represent datetimes in UTC: datetime.datetime.now(datetime.UTC)."
)


def read_clocks_from(tape: Tape) -> None:
    replace_functions(time, _readers(tape) | _with_default_times(tape) | {"sleep": _sleep(tape)})
    _replace_constructors(tape)


def _readers(tape: Tape) -> dict[str, Callable[..., Any]]:
    wall_time, read = tape.wall_time, tape.read

    def in_both_units(name: str, clock: SteadyClock) -> dict[str, Callable[..., Any]]:
        return {name: tape.reader_in_seconds(clock), f"{name}_ns": lambda: read(clock)}

    return {
        "time": tape.reader_in_seconds(None),
        "time_ns": lambda: wall_time(),
        "clock_gettime": lambda clock, /: tape.read_by_id(clock) / 1e9,
        "clock_gettime_ns": lambda clock, /: tape.read_by_id(clock),
        **in_both_units("monotonic", tape.monotonic),
        **in_both_units("perf_counter", tape.monotonic),
        **in_both_units("process_time", tape.process_time),
        **in_both_units("thread_time", tape.thread_time),
    }


def _with_default_times(tape: Tape) -> dict[str, Callable[..., Any]]:
    """Return the functions that take a time, and use the present if they are given none."""
    localtime, asctime, strftime = time.localtime, time.asctime, time.strftime

    def now() -> int:
        return tape.wall_time() // _NANOSECONDS

    def of_seconds(convert: Callable[[float], Any]) -> Callable[..., Any]:
        return lambda seconds=None, /: convert(now() if seconds is None else seconds)

    return {
        **{name: of_seconds(getattr(time, name)) for name in ("ctime", "gmtime", "localtime")},
        "asctime": lambda *when: asctime(*when or [localtime(now())]),
        "strftime": lambda format, /, *when: strftime(format, *when or [localtime(now())]),
    }


def _sleep(tape: Tape) -> Callable[[Any], None]:
    plain_sleep = time.sleep

    def sleep(seconds: Any, /) -> None:
        if hasattr(type(seconds), "__index__"):
            seconds = operator.index(seconds)
        if isinstance(seconds, int | float) and 0 <= seconds < _LONGEST_SLEEP:
            tape.sleep(seconds)
        else:
            plain_sleep(seconds)  # this raises Python's own error, in a replay too

    return sleep


def _replace_constructors(tape: Tape) -> None:
    from_timestamp = vars(datetime)["fromtimestamp"]  # `now` ignores a subclass's own

    def seconds() -> float:
        return tape.wall_time() // 1000 / 1e6

    def now(cls: type[datetime], /, tz: tzinfo | None = None) -> Any:
        return from_timestamp(cls, seconds(), tz)

    def utcnow(cls: type[datetime], /) -> datetime:
        if sys.version_info >= (3, 12):
            warnings.warn(_UTCNOW_IS_DEPRECATED, DeprecationWarning, stacklevel=2)
        utc = datetime.fromtimestamp(seconds(), UTC)
        return cls(utc.year, utc.month, utc.day, utc.hour, utc.minute, utc.second, utc.microsecond)

    def today(cls: type[date], /) -> date:
        return cls.fromtimestamp(seconds())

    _set_class_method(datetime, now)
    _set_class_method(datetime, utcnow)
    _set_class_method(date, today)


def _set_class_method(kind: type, method: Callable[..., Any]) -> None:
    """Change a native class in place. A subclass would not be the type that libraries look for."""
    (attributes,) = gc.get_referents(vars(kind))
    name = method.__name__
    attributes[name] = classmethod(wraps(getattr(kind, name))(method))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))
