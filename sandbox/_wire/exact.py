"""Carries dates, times, durations and decimals inside plain data, so that they keep their types.

Each becomes bytes: a marker, the code of its type, and its text. The marker is random, so no other
bytes begin with it. The data stays plain, and is held to the same limits as any other, until the
receiver that chose or was told the marker calls `restore`.
"""

import enum
from collections import Counter
from typing import Any

from sandbox._wire import bounds
from sandbox._wire.dataframes import scalars
from sandbox._wire.dataframes.objects import is_instance
from sandbox._wire.dataframes.records import is_tabular
from sandbox._wire.pacing import paced, pause
from sandbox._wire.values import Copier

MARKER_SIZE = 8
_STANDARD_ZONES = ("builtins", "datetime", "zoneinfo")
"""The modules of `None`, `timezone` and `ZoneInfo`."""
_LABELS_THAT_BECOME_TEXT = ("date", "time", "decimal", "period")


class MarkingCopier(Copier):
    """Marks the values that a `Copier` would turn into text or numbers."""

    def __init__(self, marker: bytes, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._marker = marker
        self.types: set[type] = set()
        """The types of the values that it has marked, and of their time zones."""

    def simplify(self, value: Any) -> Any:
        if _is_column_of_times(value) and self._keeps_dataframes:
            return value  # it is copied item by item, because its plain form has None for NaT
        if isinstance(value, enum.Enum) and scalars.scalar_for(value.value):
            value = value.value
        if not (scalar := scalars.scalar_for(value)):
            return super().simplify(value)
        if (text := _exact_text(scalar, value)) is None:
            if self._or_repr:
                return NotImplemented
            raise TypeError(_why_inexact(value))
        self.types.add(type(value))
        if (zone := type(getattr(value, "tzinfo", None))).__module__ not in _STANDARD_ZONES:
            self.types.add(zone)
        return self._marker + scalar.code + text.encode()

    def _becomes_lists(self, value: Any) -> bool:
        if is_instance(value, "numpy", "ndarray") and value.dtype.kind in "mM":
            raise TypeError("an array of times can be copied only with dataframes=True")
        is_series = is_instance(value, "pandas", "Series")
        if is_series and value.index.inferred_type.startswith(_LABELS_THAT_BECOME_TEXT):
            raise TypeError("a Series with such an index can be copied only with dataframes=True")
        is_by_item = self._keeps_dataframes and _is_column_of_times(value)
        return not is_by_item and super()._becomes_lists(value)


def _is_column_of_times(value: Any) -> bool:
    """Say whether a value is an index or an array of pandas that can hold NaT."""
    if not (hasattr(type(value), "shape") and is_tabular(value)):  # the first test is far quicker
        return False
    return getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")


def _exact_text(scalar: scalars.Scalar, value: Any) -> str | None:
    """Return a value's text, if reading that gives the same value back."""
    try:
        text = scalar.write(value)
        if len(text) > scalars.LONGEST:
            return None
        copy = scalar.read(text)
        return text if type(copy) is type(value) and repr(copy) == repr(value) else None
    except MemoryError:
        raise
    except Exception:  # a time zone's own methods may raise anything
        return None


def _why_inexact(value: Any) -> str:
    kind, zone = type(value), getattr(value, "tzinfo", None)
    problem = f"a value of type {kind.__name__} cannot be copied exactly"
    if kind not in scalars.STANDARD and not kind.__module__.startswith(("pandas", "numpy")):
        return f"{problem}: convert it to its base class"
    if zone is not None:
        return f"{problem} with its time zone: use datetime.timezone, or ZoneInfo and an IANA name"
    return f"{problem}: it is too long, or out of range"


def restore(data: Any, marker: bytes) -> Any:
    """Build the values that are marked in plain data, which may be hostile and is used up.

    Raises:
        ValueError: A marked value is not valid.
    """
    kind = type(data)
    if kind is bytes and data.startswith(marker):
        return _built(data[len(marker) :])
    if kind is list:
        for at, item in paced(enumerate(data)):
            if type(item) in (bytes, list, dict):
                data[at] = restore(item, marker)
    elif kind is dict:
        keys, values = restore(list(data), marker), restore(list(data.values()), marker)
        return _as_map(keys, values)
    return data


def _built(token: bytes) -> Any:
    pause()
    try:
        if len(token) <= 1 + scalars.LONGEST:
            return scalars.READERS[token[:1]](token[1:].decode())
    except Exception:  # zoneinfo, decimal, pandas and numpy have many errors for what is not valid
        pass
    raise ValueError("a date, a time, a duration or a decimal is not valid")


def _as_map(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    hashes = Counter[int]()
    try:
        for key, value in paced(zip(keys, values, strict=True)):
            # The hash of a decimal or a duration is predictable, so keys could be made to collide.
            if type(key) is not str:
                pause()
                hashes[hashed := hash(key)] += 1
                if hashes[hashed] > bounds.EQUAL_HASHES:
                    raise ValueError(f"over {bounds.EQUAL_HASHES} keys of a map have the same hash")
            found[key] = value
    except (TypeError, ArithmeticError, NotImplementedError):
        raise ValueError("a map has a key that cannot be hashed or compared") from None
    if len(found) < len(keys):
        raise ValueError("two keys of a map are equal")
    return found
