"""One person answers one question at a time, whichever loop it comes from."""

import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

POLL = 0.02
_busy = threading.Lock()


@asynccontextmanager
async def the_persons_attention() -> AsyncIterator[None]:
    while not _busy.acquire(blocking=False):
        await anyio.sleep(POLL)
    try:
        yield
    except anyio.get_cancelled_exc_class():
        print("\n(The question was withdrawn.)", file=sys.stderr, flush=True)
        raise
    finally:
        _busy.release()
