"""Saves DataFrames apart from the snapshot, so that one is sent again only if it has changed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from msgspec import Raw

from sandbox._guest.snapshots import NoRoom, NotData, key_of
from sandbox._wire import bounds, parts
from sandbox._wire.dataframes.objects import buffer_size
from sandbox._wire.pacing import UNPACED
from sandbox._wire.packing import pack, unpack


class _Entry(NamedTuple):
    key: str
    size: int
    packed: bytes | None
    """This is `None` once the host has it."""


class SavedDataFrames:
    """Each DataFrame is one of a snapshot's parts."""

    def __init__(self) -> None:
        self._on_host: dict[bytes, _Entry] = {}
        """What the last snapshot referred to, by fingerprint."""
        self._too_large: dict[bytes, int] = {}
        """The room in which each of these did not fit, so that it is not encoded in vain again."""
        self._kept: list[tuple[bytes, _Entry]] = []
        self._earlier: list[tuple[bytes, _Entry]] = []
        self._room = 0
        self.overflowed = False
        """Whether a DataFrame has found no room in the snapshot that is being made."""

    def begin(self, room: int, keeps_earlier: bool = False) -> None:
        """Begin a snapshot. With `keeps_earlier`, it starts out with those of the last one."""
        self._kept, self._room, self.overflowed = [], room, False
        if keeps_earlier and self._earlier:
            self._kept += self._earlier
            self._room = max(room - sum(entry.size for _, entry in self._kept), 0)

    def keep(self, value: Any) -> str:
        """Add a DataFrame to the snapshot that is being made, and return its key."""
        try:
            return self._keep(value)
        except (NoRoom, MemoryError):
            self.overflowed = True
            raise

    def _keep(self, value: Any) -> str:
        is_full = not self._room or len(self._kept) == bounds.SAVED_DATAFRAMES
        if is_full or buffer_size(value, UNPACED) > self._room:
            raise NoRoom
        try:
            fingerprint = _fingerprint(value)
            entry = self._on_host.get(fingerprint) or self._encoded(value, fingerprint)
        except (NoRoom, MemoryError):
            raise
        except Exception:  # a snippet can put a pandas object in any state
            raise NotData from None
        if entry.size > self._room:
            raise NoRoom
        self._room -= entry.size
        self._kept.append((fingerprint, entry))
        return entry.key

    def key_finder(self) -> Callable[[Any], str]:
        """Return a function that gives the key of a DataFrame in the snapshot being made."""
        entries = dict(self._kept)
        return lambda value: entries[_fingerprint(value)].key

    def __len__(self) -> int:
        return len(self._kept)

    def truncate(self, length: int) -> None:
        """Take back the DataFrames of a variable that could not be saved after all."""
        while len(self._kept) > length:
            self._room += self._kept.pop()[1].size

    def finish(self) -> dict[str, Any]:
        """Return what `Saved` is to carry. From here on, the host is taken to have it."""
        if not (self._kept or self._on_host):
            return {}
        kept, self._kept = self._kept, []
        self._earlier = [(fingerprint, entry._replace(packed=None)) for fingerprint, entry in kept]
        self._on_host = dict(self._earlier)
        return {entry.key: entry.packed and Raw(entry.packed) for _, entry in kept}

    def load(self, held: Mapping[str, memoryview], key: str) -> Any:
        """Decode one of the parts that the host holds."""
        value = unpack(held[key])
        self._on_host[_fingerprint(value)] = _Entry(key, len(held[key]), None)
        return value

    def _encoded(self, value: Any, fingerprint: bytes) -> _Entry:
        if self._room <= self._too_large.get(fingerprint, 0):
            raise NoRoom
        try:
            packed = pack(value, convert=_refuse)
            if len(packed) > self._room:
                raise NoRoom
        except (NoRoom, ValueError, MemoryError):
            self._too_large[fingerprint] = self._room
            raise NoRoom from None
        return _Entry(key_of(parts.DATAFRAME, packed), len(packed), packed)


def _fingerprint(value: Any) -> bytes:
    from sandbox._wire.dataframes.fingerprints import fingerprint  # this imports pandas

    return fingerprint(value, _refuse)


def _refuse(cell: object) -> NoReturn:
    raise NotData
