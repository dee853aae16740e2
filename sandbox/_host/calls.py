"""What a session needs from whoever answers a snippet's calls."""

import builtins
from typing import Any, Protocol

from sandbox._wire import bounds
from sandbox._wire.messages import Raise, sendable

# A snippet would mistake the first for its own, and cannot construct the second.
_NOT_AS_BASE = (MemoryError, BaseExceptionGroup)


class CallFailed(Exception):
    """Raised inside the snippet, where it can be caught."""

    def __init__(self, error: BaseException) -> None:
        base = next(
            (
                kind.__name__
                for kind in type(error).__mro__
                if getattr(builtins, kind.__name__, None) is kind
                and issubclass(kind, Exception)
                and not issubclass(kind, _NOT_AS_BASE)
            ),
            "Exception",
        )
        message = sendable(str(error)[: bounds.MESSAGE_LENGTH])
        self.reply = Raise(type(error).__name__, base, message)
        super().__init__(f"{type(error).__name__}: {message}")


class EndSnippet(Exception):
    """Ends the snippet at this call, whatever it catches. Its variables are kept."""


class Host(Protocol):
    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> object:
        """Answer a call to a declared name.

        Anything raised but `CallFailed` and `EndSnippet` kills the worker, and is raised by `run`.
        """

    def abandon(self) -> None:
        """The run is being killed. Said at once, before the call in flight has unwound."""
