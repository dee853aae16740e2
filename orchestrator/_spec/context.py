import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from orchestrator._records.trace import Usage


class Context(Mapping[str, Any]):
    """The `context` that the run was started with, and the state of the call that it is given to.

        def my_orders(context: Context) -> list[Order]:
            return database.orders_of(context["customer"])

    The host fills a parameter that has this annotation. Snippets and models never see it. To test
    a tool by itself, make one: `Context({"customer": "c-17"})`.

    Args:
        values: What the context holds. It is a read-only mapping of them.
        deadline: When the call will be cancelled, on the clock of `time.monotonic()`.
        charge: Is given the usage that `add_usage` reports.
        call_id: The id of the call.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        deadline: float | None = None,
        charge: Callable[[Usage], None] = lambda usage: None,
        call_id: str = "",
    ) -> None:
        self._values = values
        self._deadline = deadline
        self._charge = charge
        self._cancelled = False
        self._call_id = call_id

    @property
    def call_id(self) -> str:
        """An id that no other call has. It is the same if the call is made again after a crash,
        so it can serve as an idempotency key.
        """
        return self._call_id

    @property
    def deadline(self) -> float | None:
        """When the call will be cancelled, on the clock of `time.monotonic()`, or `None`."""
        return self._deadline

    @property
    def cancelled(self) -> bool:
        """Whether the call has been cancelled. A long sync function should check this and return,
        because its thread cannot be killed.
        """
        return self._cancelled

    def add_usage(
        self,
        *,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cost: float | None = None,
        requests: int = 1,
    ) -> None:
        """Charge what your code spent by itself to the run, and to every budget above the call.

        Args:
            input_tokens: The tokens that it sent to a model.
            output_tokens: The tokens that the model wrote.
            cost: The cost in US dollars. Without it, the nearest budget's `rates` price the tokens.
            requests: How many requests it made.

        Raises:
            ValueError: An amount is negative or not finite.
            ConfigError: A `max_cost` applies, and the usage has no price.
        """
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
