import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from orchestrator._definitions.usage import Usage


class Context(Mapping[str, Any]):
    """The `context` that the run was started with, and the state of the call that it is given to.

    A parameter with this annotation is filled by the host. Snippets and models never see it.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        deadline: float | None = None,
        charge: Callable[[Usage], None] = lambda usage: None,
    ) -> None:
        self._values = values
        self._deadline = deadline
        self._charge = charge
        self._cancelled = False

    @property
    def deadline(self) -> float | None:
        """When the call will be cancelled, on the clock of `time.monotonic()`."""
        return self._deadline

    @property
    def cancelled(self) -> bool:
        """A sync function's thread cannot be killed, so a long one should check this."""
        return self._cancelled

    def add_usage(
        self,
        *,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cost: float | None = None,
        requests: int = 1,
    ) -> None:
        """Charge what this code spent by itself to the run and to every budget above it."""
        if not all(0 <= n < math.inf for n in (input_tokens, output_tokens, cost or 0, requests)):
            raise ValueError("usage must be finite, and cannot be negative")
        self._charge(Usage(requests, input_tokens, output_tokens, cost))

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<Context with {list(self)}>"  # the values may be secret
