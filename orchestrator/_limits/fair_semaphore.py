"""A semaphore that serves runs in rotation, so that a large run cannot starve a small one."""

from collections import OrderedDict

import anyio


class FairSemaphore:
    """Gives a free slot to each waiting run in rotation, and within a run to its oldest waiter."""

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._waiting: OrderedDict[str, OrderedDict[anyio.Event, None]] = OrderedDict()

    def try_acquire(self) -> bool:
        """Take a slot if one is free. None is free for as long as anybody waits."""
        if not self._free:
            return False
        self._free -= 1
        return True

    async def acquire(self, run: str) -> None:
        if self.try_acquire():
            return
        granted = anyio.Event()
        waiters = self._waiting.setdefault(run, OrderedDict())
        waiters[granted] = None
        try:
            await granted.wait()
        except BaseException:
            if granted.is_set():  # the slot came at the same moment as the cancellation
                self.release()
            else:
                del waiters[granted]
                if not waiters:
                    del self._waiting[run]
            raise

    def release(self) -> None:
        if not self._waiting:
            self._free += 1
            return
        run, waiters = self._waiting.popitem(last=False)
        granted, _ = waiters.popitem(last=False)
        if waiters:
            self._waiting[run] = waiters
        granted.set()
