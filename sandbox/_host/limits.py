"""The limits on time and memory that a user can set for a sandbox."""

from dataclasses import dataclass

from sandbox._wire.bounds import MB


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The time and memory that a sandbox's snippets may use.

    A snippet that exceeds a limit is killed, and its result has an error of the kind `"timeout"`
    or `"memory"`.

        box = Sandbox("lua", limits=Limits(timeout=5, memory=64 * 1024**2))

    Args:
        timeout: Seconds for one run, or `None` for no limit. The default is 60.
        memory: Bytes for the sandbox's process, or `None` for no limit. The default is 256 MB.

    Raises:
        ValueError: `timeout` is not a number above 0, or `memory` is not a whole number of bytes
            that is at least 1 MB.
    """

    timeout: float | None = 60
    """The seconds of wall-clock time that one run may take, including time in your functions."""
    memory: int | None = 256 * MB
    """The bytes that the process may allocate beyond its starting size. Only Linux enforces it."""

    def __post_init__(self) -> None:
        if self.timeout is not None and not (
            type(self.timeout) in (int, float) and self.timeout > 0
        ):
            raise ValueError(f"timeout must be seconds above 0, or None, not {self.timeout!r}")
        if self.memory is not None and not (type(self.memory) is int and MB <= self.memory < 2**62):
            raise ValueError(
                f"memory must be a whole number of bytes, at least {MB:,}, or None, "
                f"not {self.memory!r}"
            )
