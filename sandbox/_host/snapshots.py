"""The host's copy of a session's variables, and the names of those that it has no copy of."""

from collections import deque
from collections.abc import Iterable, Mapping, Set

from sandbox._host.frames import violation
from sandbox._host.inbox import Received
from sandbox._host.inputs import KeptInputs
from sandbox._host.memory import MemoryAccount, MemoryRefused
from sandbox._host.variables import Variables
from sandbox._wire import bounds
from sandbox._wire.messages import Language, Part, Save, Saved
from sandbox._wire.snapshots import KEY_LENGTH, SMALLEST_PART

MAX_NAMES = 10_000
"""How many names of variables are reported in one list. A snippet can make a million."""
_NAME_LENGTH = 1000
_BYTES_PER_NAME = 64
_BYTES_PER_PART = 250
_SHARE_OF_THE_MEMORY = 1 / 2
"""A new snapshot arrives beside the old one, and the snippet's calls need some memory too."""


class ArrivingSnapshot:
    """Collects the answer to a `Save`, which is a `Saved` and then each part that is new."""

    def __init__(self, room: int, held: Mapping[str, bytes]) -> None:
        self.request = Save(room, list(held))
        self.saved: Saved | None = None
        self.parts: dict[str, bytes] = {}
        self._held = held
        self._room = room + 2 * SMALLEST_PART
        self._missing: deque[str] = deque()

    @property
    def is_complete(self) -> bool:
        return self.saved is not None and not self._missing

    def add(self, message: Received) -> None:
        if isinstance(message, Part) and self._missing:
            self._keep(self._missing.popleft(), message.data)
        elif self.saved is None and isinstance(message, Saved) and message.snapshot is not None:
            self.saved = message
            self._room -= len(message.snapshot)
            if len(message.parts) * SMALLEST_PART > self._room:
                raise violation("variables past the size limit")
            for key in message.parts:
                if len(key) != KEY_LENGTH:
                    raise violation("a malformed snapshot")
                if key in self._held:
                    self._keep(key, self._held[key])
                else:
                    self._missing.append(key)
        else:
            raise violation("a message out of turn")

    def _keep(self, key: str, part: bytes) -> None:
        self.parts[key] = part
        self._room -= len(part)
        if self._room < 0:
            raise violation("variables past the size limit")


class SavedVariables:
    def __init__(self, variables: Variables | None = None) -> None:
        variables = variables or Variables("lua", b"", [])
        self.snapshot = variables.snapshot
        self.parts = dict(variables.parts)
        self.unsaved = list(variables.unsaved)
        """The names of the variables that only the current guest holds."""
        self.data_only = variables.data_only
        self.is_refused = False
        """Whether the host had no memory for the last snapshot that the guest sent."""
        self.names: list[str] = []
        """The names in the snapshot. They are unknown until a guest has sent or restored one."""
        self.inputs = KeptInputs(variables.inputs, variables.inputs.keys() - variables.unsaved)
        self._lost: set[str] = set()
        """The names of the variables that are gone, until a result has reported them."""
        self._memory: MemoryAccount | None = None

    @property
    def lost(self) -> Set[str]:
        return self._lost

    def as_variables(self, language: Language) -> Variables | None:
        inputs = self.inputs
        unsaved = sorted(self._lost.union(self.unsaved, inputs.reset) - inputs.waiting)
        if not (self.snapshot or unsaved or inputs.packed):
            return None
        packed = dict(inputs.packed)
        return Variables(language, self.snapshot, unsaved, packed, self.parts, self.data_only)

    def add_inputs(self, packed: Mapping[str, bytes]) -> None:
        self.inputs.add(packed)
        self._lost.difference_update(packed)

    def expect_next(self, memory: MemoryAccount) -> ArrivingSnapshot:
        held = len(self.snapshot) + sum(map(len, self.parts.values()))
        share = max(held + SMALLEST_PART, (held + memory.room) * _SHARE_OF_THE_MEMORY)
        return ArrivingSnapshot(int(min(share, bounds.SNAPSHOT_SIZE)), self.parts)

    def update(self, saved: Saved, parts: dict[str, bytes], memory: MemoryAccount) -> None:
        """Keep a guest's snapshot. If there is no memory for it, all the variables are unsaved."""
        if saved.snapshot is None:
            return self.inputs.after_snapshot(self.unsaved)
        kept, lost = _first(saved.kept), _first(saved.lost)
        self.release()
        self._memory = MemoryAccount(memory)
        names = kept + lost
        try:
            self._memory.take(len(saved.snapshot) + sum(_BYTES_PER_NAME + len(n) for n in names))
            self._memory.take(sum(_BYTES_PER_PART + len(each) for each in parts.values()))
        except MemoryRefused:
            return self.refuse(names)
        self.snapshot, self.parts, self.names = saved.snapshot, parts, kept
        self.unsaved, self.is_refused, self.data_only = lost, False, False
        return self.inputs.after_snapshot(lost)

    def refuse(self, names: Iterable[str]) -> None:
        """Do without a snapshot. An older one would bring back values that have changed."""
        self.unsaved = _first(list(dict.fromkeys([*names, *self.unsaved, *self.names])))
        self.snapshot, self.names, self.parts, self.is_refused = b"", [], {}, True
        self.inputs.after_snapshot(self.unsaved)
        self.release()

    def restored(self, kept: list[str], lost: list[str]) -> None:
        self.names = _first(kept)
        self._lost.update(set(_first(lost)) - self.inputs.waiting)

    def upgrade(
        self, snapshot: bytes, parts: dict[str, bytes], names: list[str], lost: set[str]
    ) -> None:
        """Take a snapshot in place of one in an older format, which may have lacked more."""
        self.snapshot, self.parts, self.names = snapshot, parts, names
        self.inputs.withdraw_reset(names)
        self._lost = lost.difference(self.inputs.packed)

    def lose_guest(self) -> None:
        self._lost |= self.inputs.replace_lost(self.unsaved)
        self.unsaved, self.is_refused = [], False

    def lose_snapshot(self) -> None:
        self._lost |= self.inputs.replace_lost(self.names)
        self.snapshot, self.names, self.parts = b"", [], {}
        self.release()

    def take_lost(self) -> list[str]:
        """Return the names of the variables that have been lost, only once."""
        lost = sorted(self._lost)
        self._lost.clear()
        return lost

    def release(self) -> None:
        if self._memory:
            self._memory.give_back()


def _first(names: list[str]) -> list[str]:
    return [name[:_NAME_LENGTH] for name in names[:MAX_NAMES]]
