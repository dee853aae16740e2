from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Usage:
    """What was spent on models, by an agent and all its descendants."""

    requests: int = 0
    """The number of requests to models."""
    input_tokens: int = 0
    """The tokens that were sent, including cached ones."""
    output_tokens: int = 0
    """The tokens that models wrote."""
    cost: float | None = 0.0
    """The cost in US dollars, or `None` if any request had no known price."""
    estimated: bool = False
    """Whether it includes a guess, for a request that was cut off or that reported no usage."""

    @property
    def tokens(self) -> int:
        """The sum of the input and output tokens."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
            self.estimated or other.estimated,
        )


NO_USAGE = Usage()
