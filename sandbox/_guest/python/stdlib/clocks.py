"""Makes the functions of `time` and `datetime` that read a clock read it from the tape."""

import ctypes
import gc
import sys
import time
import warnings
from collections.abc import Callable
from datetime import UTC, date, datetime, tzinfo
from functools import wraps
from typing import Any

from sandbox._guest.python.native_functions import replace_functions
from sandbox._guest.tape import Tape

_NANOSECONDS = 10**9
_UTCNOW_IS_DEPRECATED = (
    "datetime.datetime.utcnow() is deprecated and scheduled for removal in a future version. Use "
    "timezone-aware objects to represent datetimes in UTC: datetime.datetime.now(datetime.UTC)."
)


def read_clocks_from(tape: Tape) -> None:
    replace_functions(time, _readers(tape) | _with_default_times(tape))
    _replace_constructors(tape)


def _readers(tape: Tape) -> dict[str, Callable[..., Any]]:
    clocks = {
        "time": tape.wall,
        "monotonic": tape.monotonic,
        "perf_counter": tape.monotonic,
        "process_time": tape.process_time,
        "thread_time": tape.thread_time,
    }
    return {
        **{name: clock.seconds for name, clock in clocks.items()},
        **{f"{name}_ns": clock.nanoseconds for name, clock in clocks.items()},
        "clock_gettime": lambda clock, /: tape.read_by_id(clock) / 1e9,
        "clock_gettime_ns": lambda clock, /: tape.read_by_id(clock),
    }


def _with_default_times(tape: Tape) -> dict[str, Callable[..., Any]]:
    """Return the functions that take a time, and use the present if they are given none."""
    localtime, asctime, strftime = time.localtime, time.asctime, time.strftime

    def now() -> int:
        return tape.wall.nanoseconds() // _NANOSECONDS

    def of_seconds(convert: Callable[[float], Any]) -> Callable[..., Any]:
        return lambda seconds=None, /: convert(now() if seconds is None else seconds)

    return {
        **{name: of_seconds(getattr(time, name)) for name in ("ctime", "gmtime", "localtime")},
        "asctime": lambda *when: asctime(*when or [localtime(now())]),
        "strftime": lambda format, /, *when: strftime(format, *when or [localtime(now())]),
    }


def _replace_constructors(tape: Tape) -> None:
    from_timestamp = vars(datetime)["fromtimestamp"]  # `now` ignores a subclass's own

    def seconds() -> float:
        return tape.wall.nanoseconds() // 1000 / 1e6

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
