"""Counts the memory that the host holds on behalf of snippets."""

import math
import weakref
from collections.abc import Callable
from typing import Self

from sandbox._host.base.errors import SandboxError
from sandbox._wire import bounds

_TAKEN_AHEAD = 2 * bounds.KB
_SMALL = 256 * bounds.KB
_KEPT_FOR_SMALL_AMOUNTS = 1 / 16
"""Large values cannot take this part of a limit, so whoever is refused has room to carry on."""


class MemoryRefused(SandboxError):
    """A `MemoryAccount` has no room for what was asked of it."""


class MemoryAccount:
    """Counts bytes of the host's memory, against its own limit and those of its parents.

    A `with` block gives back all that was taken from the account when it ends.

    Args:
        parent: The account in which this one's bytes count too.
        limit: The most bytes that this account and those below it may hold together.

    Attributes:
        limit: As it was given.
        used: If it has a limit, the bytes that it and the accounts below it hold now.
    """

    def __init__(self, parent: "MemoryAccount | None" = None, limit: int | None = None) -> None:
        self.limit = limit
        self.used = 0
        self._own = 0
        self._limited: tuple[MemoryAccount, ...] = parent._limited if parent else ()
        """The accounts that count this one's bytes. Only an account with a limit counts."""
        if limit is not None:
            self._limited = (self, *self._limited)
            self._evictable: dict[MemoryAccount, weakref.WeakMethod[Callable[[], None]]] = {}
            """The accounts below this one whose bytes can be evicted."""
            self._evictable_size = 0
            """The bytes that those hold. A large tree has too many of them to add up each time."""

    @property
    def room(self) -> float:
        """How many more bytes fit under every limit. It is `math.inf` if there is no limit."""
        least = math.inf
        for each in self._limited:
            if (room := each._room() + each._evictable_size) < least:
                least = room
        return least

    def take(self, size: int) -> None:
        """Count some more bytes.

        Args:
            size: How many. If it is negative, that many are given back.

        Raises:
            MemoryRefused: They do not fit under a limit. Nothing is counted then.
        """
        for account in self._limited if size > 0 else ():
            reserve = _KEPT_FOR_SMALL_AMOUNTS * (account.limit or 0) if size > _SMALL else 0
            if size > account._room() - reserve and not account._make_room(size + reserve):
                raise account.refusal(size)
        self._count(size)

    def _make_room(self, size: float) -> bool:
        if size > self._room() + self._evictable_size:
            return False
        for holder in sorted(self._evictable, key=lambda account: -account._own):
            if size <= self._room():
                break
            if evict := self._evictable[holder]():
                evict()
            else:
                holder.give_back()
        return size <= self._room()

    def _count(self, size: int) -> None:
        self._own += size
        for account in self._limited:
            account.used += size

    def give_back(self) -> None:
        """Stop counting what was taken from this account. Those below it keep theirs."""
        if self._own:
            self.take(-self._own)

    def move_to(self, other: "MemoryAccount") -> "MemoryAccount":
        """Have another account count what was taken from this one, and return that account.

        Args:
            other: Its limits are not checked, because the bytes are in use already.
        """
        if size := self._own:
            self.give_back()
            other._count(size)
        return other

    def refusal(self, size: int) -> MemoryRefused:
        """Make the error that this account's limit raises. Override it to change the wording.

        Args:
            size: The bytes that were asked for.
        """
        return MemoryRefused(f"the host has no room for {size:,} more bytes from this sandbox")

    def _room(self) -> int:
        return (self.limit or 0) - self.used

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.give_back()


class EvictableAccount(MemoryAccount):
    """Counts bytes that are evicted when another account would otherwise be refused."""

    def __init__(self, evict: Callable[[], None]) -> None:
        """`evict` is a bound method, which has to call `give_back`."""
        super().__init__()
        self._evict = weakref.WeakMethod(evict)

    def move_under(self, parent: MemoryAccount) -> None:
        """Count under the limits of `parent` from now on. If those are new, start from nothing."""
        if self._limited != parent._limited:
            self.give_back()
            self._limited = parent._limited

    def grow_to(self, size: int) -> bool:
        """Count this many bytes in all, if nobody else needs them. Say whether they are counted."""
        if size > self._own:
            more = size + _TAKEN_AHEAD - self._own
            for account in self._limited:
                if more > account._room() - _KEPT_FOR_SMALL_AMOUNTS * (account.limit or 0):
                    return False
            self._count(more)
        return True

    def resize(self, size: int) -> None:
        if self._own > size + 2 * _TAKEN_AHEAD:
            self.give_back()
        self.grow_to(size)

    def _count(self, size: int) -> None:
        super()._count(size)
        for account in self._limited:
            account._evictable[self] = self._evict
            account._evictable_size += size

    def give_back(self) -> None:
        super().give_back()
        for account in self._limited:
            account._evictable.pop(self, None)
