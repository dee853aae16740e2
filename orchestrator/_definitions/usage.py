from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Usage:
    """What was spent on models, by an agent and all its descendants."""

    requests: int = 0
    input_tokens: int = 0
    """Cached tokens included."""
    output_tokens: int = 0
    cost: float | None = 0.0
    """In US dollars; `None` if any request had no known price."""
    estimated: bool = False
    """Whether it includes a guess, for a request that was cut off or that reported no usage."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
            self.estimated or other.estimated,
        )


NOTHING = Usage()
