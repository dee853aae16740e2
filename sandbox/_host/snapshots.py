"""The host's copy of a session's variables, and the names of those that it has no copy of."""

from collections.abc import Iterable, Mapping, Set

from sandbox._host.frames import violation
from sandbox._host.inbox import Dropped
from sandbox._host.inputs import KeptInputs
from sandbox._host.memory import MemoryAccount, MemoryRefused
from sandbox._host.variables import Variables
from sandbox._wire import bounds
from sandbox._wire.messages import Compare, Interface, Language, Open, Saved
from sandbox._wire.parts import DATAFRAME, KEY_LENGTH, SMALLEST_VARIABLE, VARIABLE

MAX_NAMES = 10_000
"""How many names of variables are reported in one list. A snippet can make a million."""
_BYTES_PER_NAME = 64
_BYTES_PER_PART = 250
_MOST_PARTS = bounds.SAVED_DATAFRAMES + bounds.SNAPSHOT_SIZE // SMALLEST_VARIABLE
_SHARE_FOR_DATAFRAMES = 1 / 4
"""New ones are in memory twice as they arrive, beside the old ones and the snippet's value."""


def opening(interface: Interface, snapshot: bytes, parts: Mapping[str, bytes]) -> Open:
    """Make the message that restores variables in a new guest."""
    return Open(interface, snapshot, _views(parts))


def _views(parts: Mapping[str, bytes], kind: str = "") -> dict[str, memoryview]:
    return {key: memoryview(part) for key, part in parts.items() if key.startswith(kind)}


def _size(parts: Mapping[str, bytes], kind: str = "") -> int:
    return sum(len(part) for key, part in parts.items() if key.startswith(kind))


class SavedVariables:
    def __init__(self, variables: Variables | None = None) -> None:
        self.snapshot = variables.snapshot if variables else b""
        self.parts = dict(variables.parts) if variables else {}
        self.unsaved = list(variables.unsaved) if variables else []
        """The names of the variables that only the current guest holds, or a replay could make."""
        self.is_refused = False
        """Whether the host had no memory for the last snapshot that the guest sent."""
        self._in_snapshot: list[str] = []
        """The names in the snapshot. They are unknown until a guest has sent one."""
        self.inputs = KeptInputs(variables.inputs if variables else {})
        self._lost: set[str] = set()
        """The names of the variables that are gone, until a result has reported them."""
        self._memory: MemoryAccount | None = None

    @property
    def size(self) -> int:
        return len(self.snapshot) + _size(self.parts)

    @property
    def absent(self) -> set[str]:
        """The names of the variables that the snapshot lacks, including those that are lost."""
        return self._lost.union(self.unsaved)

    @property
    def lost(self) -> Set[str]:
        return self._lost

    def resume_inputs(self, due: Iterable[str], sent: Iterable[str]) -> None:
        """Tell the inputs that another session had yet to set from the variables that it had."""
        self.inputs.resume(due, sent)
        waiting = self.inputs.not_in_snapshot
        self.unsaved = [name for name in self.unsaved if name not in waiting]

    def as_variables(self, language: Language) -> Variables | None:
        unsaved = sorted(self._lost.union(self.unsaved, self.inputs.not_in_snapshot))
        if not (self.snapshot or unsaved):
            return None
        return Variables(language, self.snapshot, unsaved, dict(self.inputs.packed), self.parts)

    def comparison(self, left_out: Iterable[str]) -> Compare:
        return Compare(self.snapshot, sorted(left_out), _views(self.parts, VARIABLE))

    def add_inputs(self, packed: Mapping[str, bytes]) -> None:
        self.inputs.add(packed)
        self._lost.difference_update(packed)

    def room_for_dataframes(self, memory: MemoryAccount) -> int:
        """Say how many bytes of DataFrames the next snapshot may come with.

        After a refusal it is none, so that the other variables may fit.
        """
        held = _size(self.parts, DATAFRAME)
        share = max(held, (held + memory.room) * _SHARE_FOR_DATAFRAMES)
        return 0 if self.is_refused else int(min(share, bounds.DATAFRAMES_SIZE))

    def update(self, saved: Saved | Dropped, assigned: list[str], memory: MemoryAccount) -> None:
        """Keep a guest's snapshot. If there is no memory for it, all the variables are unsaved."""
        if isinstance(saved, Dropped):
            return self._refuse([*assigned, *self.unsaved, *self._in_snapshot])
        unchanged = Saved(None, self.unsaved, self._in_snapshot, dict.fromkeys(self.parts))
        if saved == unchanged and not self.inputs.packed:
            return None
        kept, lost = saved.kept[:MAX_NAMES], saved.lost[:MAX_NAMES]
        if saved.snapshot is None and self.is_refused:
            return self._refuse(kept + lost)
        snapshot = self.snapshot if saved.snapshot is None else saved.snapshot
        parts = self._parts_for(saved, snapshot)
        self.release()
        self._memory = MemoryAccount(memory)
        names = kept + lost
        try:
            self._memory.take(len(snapshot) + sum(map(len, names)) + _BYTES_PER_NAME * len(names))
            self._memory.take(sum(_BYTES_PER_PART + len(each) for each in parts.values()))
        except MemoryRefused:
            return self._refuse(names)
        self.parts = parts
        self.snapshot, self._in_snapshot = snapshot, kept
        self.unsaved, self.is_refused = lost, False
        self.inputs.after_snapshot(kept, lost)
        return None

    def lose(self, names: Set[str]) -> None:
        """Lose those of these variables that the snapshot does not hold."""
        if names:
            self._lost |= self.inputs.replace_lost(filter(names.__contains__, self.unsaved))
            self.unsaved = [name for name in self.unsaved if name not in names]

    def lose_guest(self) -> None:
        self._lost |= self.inputs.replace_lost(self.unsaved)
        self.unsaved, self.is_refused = [], False

    def lose_snapshot(self) -> None:
        self._lost |= self.inputs.replace_lost(self._in_snapshot)
        self.snapshot, self._in_snapshot, self.parts = b"", [], {}
        self.release()

    @property
    def has_losses(self) -> bool:
        return bool(self._lost or self.inputs.reset)

    def take_lost(self) -> list[str]:
        """Return the names of the variables that have been lost, only once."""
        lost = sorted(self._lost)
        self._lost.clear()
        return lost

    def release(self) -> None:
        if self._memory:
            self._memory.give_back()

    def _parts_for(self, saved: Saved, snapshot: bytes) -> dict[str, bytes]:
        if len(saved.parts) > _MOST_PARTS:
            raise violation("variables past the size limit")
        found = {key: sent or self.parts.get(key, b"") for key, sent in saved.parts.items()}
        if not all(len(key) == KEY_LENGTH and part for key, part in found.items()):
            raise violation("a malformed snapshot")
        dataframes = _size(found, DATAFRAME)
        others = len(snapshot) + _size(found) - dataframes
        # The extra kilobyte allows for the encoding of the list that holds the variables.
        if dataframes > bounds.DATAFRAMES_SIZE or others > bounds.SNAPSHOT_SIZE + bounds.KB:
            raise violation("variables past the size limit")
        return found

    def _refuse(self, names: list[str]) -> None:
        # An older snapshot must not stay, because it would bring back values that have changed.
        self.unsaved = [name[:100] for name in list(dict.fromkeys(names))[:MAX_NAMES]]
        self.snapshot, self._in_snapshot, self.is_refused = b"", [], True
        self.parts = {}
        self.release()
