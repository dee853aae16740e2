"""The host's copy of a session's variables, and the names of those that it has no copy of."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from sandbox._host.base.errors import violation
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.state.log_entries import Log
from sandbox._wire import bounds
from sandbox._wire.forking import Language
from sandbox._wire.messages import KEY_LENGTH, PREFIX, SMALLEST_PART, Part, Save, Saved, narrowed

_BYTES_PER_NAME = 64
_BYTES_PER_PART = 250
_SHARE_OF_THE_MEMORY = 1 / 2
"""A new snapshot arrives beside the old one, and the snippet's calls need some memory too."""


class Variables(NamedTuple):
    """A session's variables, in a form that can be stored and given to another session."""

    language: Language
    """The language of the session that they came from."""
    snapshot: bytes
    """The variables, by value. Only a guest decodes these bytes, never the host."""
    unsaved: list[str]
    """The names of the variables that the snapshot could not hold, such as connections."""
    inputs: Mapping[str, bytes] = MappingProxyType({})
    """The packed values from `Session.add_inputs`, for those that the snapshot does not hold."""
    parts: Mapping[str, bytes] = MappingProxyType({})
    """The pieces of large values that the snapshot refers to, by a hash of their bytes."""
    data_only: bool = False
    """Whether a guest is to restore only data, and name as lost all that could run as code."""


class KeptInputs:
    """The host's copies of a session's inputs, which a new guest gets if no snapshot holds them."""

    def __init__(self, packed: Mapping[str, bytes], due: Iterable[str]) -> None:
        self.packed = dict(packed)
        self._due = set(due)
        """The names that the next run has to be sent."""
        self._sent: set[str] = set()
        """The names that the last run was sent, until its snapshot has arrived."""
        self.reset: set[str] = set()
        """The names that have gone back to their first values, until a result has reported them."""

    @property
    def waiting(self) -> set[str]:
        """The inputs that no finished run has had."""
        return (self._due | self._sent) - self.reset

    def add(self, packed: Mapping[str, bytes]) -> None:
        self.packed.update(packed)
        self._due.update(packed)
        self.reset.difference_update(packed)

    def take_due(self) -> dict[str, bytes]:
        if not (self._due or self._sent):
            return {}
        self._sent, self._due = self._due, set()
        return {name: self.packed[name] for name in sorted(self._sent)}

    def mark_sent(self, names: Iterable[str]) -> None:
        """Note that the unfinished run of another session was sent these."""
        self._sent = self.packed.keys() & names
        self._due -= self._sent

    def after_snapshot(self, unsaved: Collection[str]) -> None:
        """Forget the inputs that the snapshot holds, and those that have been deleted."""
        self._sent = set()
        if self.packed:
            needed = self._due.union(unsaved)
            self.packed = {name: data for name, data in self.packed.items() if name in needed}

    def replace_lost(self, names: Iterable[str]) -> set[str]:
        """Have the next run get the inputs among these lost variables. Return the other names."""
        lost = set(names)
        self.reset |= lost.intersection(self.packed) - self._due - self._sent
        self._due |= lost.intersection(self.packed) - self._sent
        return lost.difference(self.packed)

    def withdraw_reset(self, names: Iterable[str]) -> None:
        """Forget those inputs that were to be reset, and that a snapshot holds after all."""
        for name in self.reset.intersection(names):
            self.reset.remove(name)
            self._due.discard(name)
            del self.packed[name]

    def send_again(self) -> None:
        """Have the next run get what the last one was sent, because that one did not end."""
        self._due |= self._sent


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

    def add(self, message: object) -> None:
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
    def __init__(self, variables: Variables | None) -> None:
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
        self.lost: set[str] = set()
        """The names of the variables that are gone, until a result has reported them."""
        self._memory = MemoryAccount()

    def as_variables(self, language: Language) -> Variables | None:
        inputs = self.inputs
        unsaved = sorted(self.lost.union(self.unsaved, inputs.reset) - inputs.waiting)
        if not (self.snapshot or unsaved or inputs.packed):
            return None
        packed = dict(inputs.packed)
        return Variables(language, self.snapshot, unsaved, packed, self.parts, self.data_only)

    def add_inputs(self, packed: Mapping[str, bytes]) -> None:
        self.inputs.add(packed)
        self.lost.difference_update(packed)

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
        self.lost.update(set(_first(lost)) - self.inputs.waiting)

    def upgrade(self, made: Self, lost: set[str]) -> None:
        """Take a snapshot in place of one in an older format, which may have lacked more."""
        self.snapshot, self.parts, self.names = made.snapshot, made.parts, made.names
        self.inputs.withdraw_reset(made.names)
        self.lost = lost.difference(self.inputs.packed)

    def lose_guest(self) -> None:
        self.lost |= self.inputs.replace_lost(self.unsaved)
        self.unsaved, self.is_refused = [], False

    def lose_snapshot(self) -> None:
        self.lost |= self.inputs.replace_lost(self.names)
        self.snapshot, self.names, self.parts = b"", [], {}
        self.release()

    def keep_only(self, names: Collection[str]) -> None:
        """Forget the guest and all other variables. The next guest does not restore them."""
        self.lose_guest()
        self.names = [name for name in self.names if name in names]
        self.lost.intersection_update(names)
        if names and self.snapshot.startswith(PREFIX):
            self.snapshot = narrowed(self.snapshot, names)
            return
        self.snapshot, self.parts = b"", {}
        self.inputs = self.inputs if names else KeptInputs({}, ())
        self.release()

    def take_losses(self) -> tuple[list[str], list[str]]:
        """Return the variables that have been lost and the inputs that were reset, only once."""
        losses = sorted(self.lost), sorted(self.inputs.reset)
        self.lost, self.inputs.reset = set(), set()
        return losses

    def release(self) -> None:
        self._memory.give_back()


def _first(names: list[str]) -> list[str]:
    return [name[: bounds.NAME_LENGTH] for name in names[: bounds.NAMES]]


class SessionState(NamedTuple):
    """All that one session hands on to another."""

    variables: Variables | None = None
    files: Mapping[str, bytes] | None = None
    log: Log | None = None
    mounts: Mapping[str, Any] = MappingProxyType({})
    """A `Mounted` for each. A dump has only their records, since it must never grant a path."""
    timezone: str = "UTC"
