"""The host's copies of a session's inputs, which a new guest gets if no snapshot holds them."""

from collections.abc import Collection, Iterable, Mapping

from sandbox._wire import bounds

_SMALL = 64 * bounds.KB


class KeptInputs:
    def __init__(self, packed: Mapping[str, bytes]) -> None:
        self.packed = dict(packed)
        self._due: set[str] = set()
        """The names that the next run has to be sent."""
        self._sent: set[str] = set()
        """The names that the last run was sent, until its snapshot has arrived."""
        self.reset: set[str] = set()
        """The names that have gone back to their first values, until a result has reported them."""

    @property
    def not_in_snapshot(self) -> set[str]:
        return self._due | self._sent

    def add(self, packed: Mapping[str, bytes]) -> None:
        self.packed.update(packed)
        self._due.update(packed)
        self.reset.difference_update(packed)

    def take_due(self) -> dict[str, bytes]:
        if not (self._due or self._sent):
            return {}
        self._sent, self._due = self._due, set()
        return {name: self.packed[name] for name in sorted(self._sent)}

    def after_snapshot(self, kept: Collection[str], unsaved: Collection[str]) -> None:
        """Forget the inputs that have been deleted, and the small ones that the snapshot holds.

        A large one is kept even if this snapshot holds it, because the next may have no room.
        """
        self._sent = set()
        if self.packed:
            large = (name for name in kept if len(self.packed.get(name, b"")) > _SMALL)
            needed = self._due.union(unsaved, large)
            self.packed = {name: data for name, data in self.packed.items() if name in needed}

    def replace_lost(self, names: Iterable[str]) -> set[str]:
        """Have the next run get the inputs among these lost variables. Return the other names."""
        lost = set(names)
        self.reset |= lost.intersection(self.packed) - self._due
        self._due |= lost.intersection(self.packed)
        return lost.difference(self.packed)

    def send_again(self) -> None:
        """Have the next run get what the last one was sent, because that one did not end."""
        self._due |= self._sent

    def resume(self, due: Iterable[str], sent: Iterable[str]) -> None:
        """Take up where another session was, as its log tells."""
        self._due, self._sent = self.packed.keys() & due, self.packed.keys() & sent

    def take_reset(self) -> list[str]:
        """Return the names of the inputs that have gone back to their first values, only once."""
        reset = sorted(self.reset)
        self.reset.clear()
        return reset
