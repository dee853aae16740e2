from dataclasses import dataclass

from sandbox._wire.bounds import MB


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a sandbox may use. `None` lifts a limit."""

    timeout: float | None = 60
    """Seconds of wall clock for one run, with the host functions that it waits on."""
    memory: int | None = 256 * MB
    """Bytes, above what the fresh process has."""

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
