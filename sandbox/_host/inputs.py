"""The host's copies of a session's inputs, which a new guest gets if no snapshot holds them."""

from collections.abc import Collection, Iterable, Mapping


class KeptInputs:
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

    def take_reset(self) -> list[str]:
        """Return the names of the inputs that have gone back to their first values, only once."""
        reset = sorted(self.reset)
        self.reset.clear()
        return reset
