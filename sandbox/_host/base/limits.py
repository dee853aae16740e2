"""The limits on time, memory and disk space that a user can set for a sandbox."""

from dataclasses import dataclass

from sandbox._host.base.errors import check_seconds
from sandbox._wire.bounds import CONCURRENT_CALLS, MB


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The time, memory and disk space that a sandbox's snippets may use.

    A snippet that runs out of time or memory is killed, and its result has an error of the kind
    `"timeout"` or `"memory"`. A write past the disk limit fails with an error that it can catch.

        box = Sandbox("lua", limits=Limits(timeout=5, memory=64 * 1024**2))

    Args:
        timeout: Seconds for one run, or `None` for no limit. The default is 60.
        memory: Bytes for the sandbox's process, or `None` for no limit. The default is 256 MB.
        disk: Bytes for the files in the working folder, or `None` for no limit. The default is
            256 MB.
        max_concurrent_calls: How many of a snippet's calls to your functions may run at once. Any
            more wait in a queue. The default is 16.
        cpu: Seconds of CPU time for one run, or `None` for no limit, which is the default.

    Raises:
        ValueError: `timeout` or `cpu` is not a number above 0, `memory` is not a whole number of
            bytes that is at least 1 MB, `disk` is not a whole number of bytes above 0, or
            `max_concurrent_calls` is not a whole number from 1 to 10,000.
    """

    timeout: float | None = 60
    """The seconds of wall-clock time that one run may take, including time in your functions."""
    memory: int | None = 256 * MB
    """The bytes that the process may allocate beyond its starting size. Only Linux enforces it."""
    disk: int | None = 256 * MB
    """The bytes that all the files in the working folder may take, including temporary ones.

    There may be one file or folder for each 4 kB of this, but at least 16. A writable mount
    counts, and a read-only one does not.
    """
    max_concurrent_calls: int = 16
    """How many calls one snippet may have in flight, as with `parallel_map` or `asyncio.gather`."""
    cpu: float | None = None
    """The seconds of CPU time that one run may use. Waiting is free. Only Linux enforces it.

    It is checked every 10 ms, or less often when hundreds of runs are under way. A run that has
    passed it is a timeout, even if it ends before the next check.
    """

    def __post_init__(self) -> None:
        calls = self.max_concurrent_calls
        if not (type(calls) is int and 0 < calls <= CONCURRENT_CALLS):
            raise ValueError(
                f"max_concurrent_calls must be a whole number from 1 to {CONCURRENT_CALLS:,}, "
                f"not {calls!r}"
            )
        check_seconds("timeout", self.timeout)
        check_seconds("cpu", self.cpu)
        if self.memory is not None and not (type(self.memory) is int and MB <= self.memory < 2**62):
            raise ValueError(
                f"memory must be a whole number of bytes, at least {MB:,}, or None, "
                f"not {self.memory!r}"
            )
        if self.disk is not None and not (type(self.disk) is int and 0 < self.disk < 2**60):
            raise ValueError(
                f"disk must be a whole number of bytes above 0, or None, not {self.disk!r}"
            )
