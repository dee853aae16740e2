"""Holds a log's entries, and counts them in the host's memory."""

import os
from collections.abc import Callable, Collection

from sandbox._host.log.entries import Log
from sandbox._host.memory import MemoryAccount, YieldingAccount
from sandbox._wire.bounds import KB

BYTES_PER_ENTRY = 128
"""What each entry counts for beside its length. This bounds the number of entries too."""
_BYTES_TAKEN_AHEAD = 2 * KB


def size_of(entries: Collection[bytes]) -> int:
    return sum(map(len, entries)) + BYTES_PER_ENTRY * len(entries)


class Buffer:
    def __init__(self, give_way: Callable[[], None]) -> None:
        self.id = ""
        self.entries: list[bytes] = []
        self.size = 0
        self.limit = 0
        self._counted = 0
        self._memory = YieldingAccount(None, give_way)

    @property
    def view(self) -> Log | None:
        return Log(self.id, self.entries, len(self.entries)) if self.entries else None

    def add(self, entry: bytes) -> bool:
        """Append an entry, unless there is no room for it. Say whether it was appended."""
        size = self.size + len(entry) + BYTES_PER_ENTRY
        if size > self.limit or (size > self._counted and not self._count_up_to(size)):
            return False
        self.size = size
        self.entries.append(entry)
        return True

    def add_anyway(self, entry: bytes) -> None:
        """Append one of the small entries without which the log would not be true."""
        self.size += len(entry) + BYTES_PER_ENTRY
        self.entries.append(entry)

    def replace(self, entries: list[bytes], id: str | None = None) -> None:
        """Begin anew with these entries. The views of the old ones stay as they are."""
        self.id, self.entries, self.size = id or os.urandom(16).hex(), entries, size_of(entries)
        if self._counted > self.size + 2 * _BYTES_TAKEN_AHEAD:
            self.release()
        self.count()

    def count_in(self, memory: MemoryAccount) -> bool:
        """Count the log under the limits of this account from now on. Say whether it fits."""
        if not self._memory.has_the_limits_of(memory):
            self._memory, self._counted = self._memory.under(memory), 0
        return self.count()

    def count(self) -> bool:
        """Count all the entries, and say whether there was room for them."""
        return self.size <= self._counted or self._count_up_to(self.size)

    def release(self) -> None:
        self._memory.give_back()
        self._counted = 0

    def _count_up_to(self, size: int) -> bool:
        more = size + _BYTES_TAKEN_AHEAD - self._counted
        if is_taken := self._memory.take_if_unused(more):
            self._counted += more
        return is_taken
