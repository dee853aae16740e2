"""Finding guests, which are the processes of sandboxes, and waiting for them to change."""

import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio
import psutil
import pytest

both_backends = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])

SPIN = {
    "lua": "while true do pcall(function() while true do end end) end",
    "python": "while True:\n try:\n  while True: pass\n except BaseException: pass",
}
OUT_OF_MEMORY = {"lua": "local x = ('x'):rep(2e9)", "python": "'x' * 10**10"}
"""Code that gets its guest killed at once, with no deadline to wait for."""
LONG_C_CALL = {
    "lua": 'return ("a"):rep(60):find(("a-"):rep(30) .. "b")',
    "python": "9 ** 9 ** 9",
}


def alive(process):
    """Whether a process can still run. One that has released its memory cannot, reaped or not."""
    try:
        return process.is_running() and process.memory_info().vms > 0
    except psutil.NoSuchProcess:
        return False


def guests(root=None):
    """The live guests below `root`, which defaults to this process.

    The spare processes that a fork server keeps ready belong to no sandbox, and are left out.
    """
    found = []
    for process in (root or psutil.Process()).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name() in ("sandbox-lua", "sandbox-python") and alive(process):
                found.append(process)
    return found


def wait_until(condition, seconds=20):
    """Poll for a change in another process, which has no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


async def until(condition):
    with anyio.fail_after(20):
        while not (result := condition()):
            await anyio.sleep(0.005)
    return result


async def no_guests():
    await until(lambda: not guests())


def assert_guests_killed():
    """Check that each guest has been sent SIGKILL by now, and that it then disappears.

    Closing an idle sandbox does not wait for the kernel, which may be slow to remove its process.
    """
    for guest in guests():
        with suppress(FileNotFoundError, ProcessLookupError):
            status = Path(f"/proc/{guest.pid}/status").read_text()
            pending = int(re.search(r"ShdPnd:\s+(\w+)", status)[1], 16)
            assert pending >> (signal.SIGKILL - 1) & 1 or not alive(guest), f"{guest} was left"
    wait_until(lambda: not guests())


class Unsaved(NamedTuple):
    """Code that sets `unsaved` to what no snapshot holds, and an expression that gets 1 from it."""

    make: str
    use: str


UNSAVED = {
    "lua": Unsaved(
        "unsaved = coroutine.create(function() while true do coroutine.yield(1) end end)",
        "select(2, coroutine.resume(unsaved))",
    ),
    "python": Unsaved("unsaved = (1 for _ in range(99))", "next(unsaved)"),
}
