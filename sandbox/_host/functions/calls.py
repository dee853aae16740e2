"""The protocol for answering a snippet's calls, and the exceptions that a handler can raise."""

import builtins
from typing import Any, NamedTuple, Protocol

from sandbox._host.base.errors import SandboxError
from sandbox._host.functions.urls import without_url_secrets
from sandbox._wire import bounds
from sandbox._wire.messages import Interface, Raise
from sandbox._wire.text import cut, sendable

# A guest would take a MemoryError to mean that its own memory had run out, and it cannot build an
# exception group from a message alone.
_NOT_AS_BASE = (MemoryError, BaseExceptionGroup)


class CallFailed(SandboxError):
    """A handler raises this to make a call fail inside the snippet, which can catch the error.

    Args:
        error: The snippet gets this exception's type name and message, and no traceback. The
            message's URLs lose their credentials and the values of their queries.
        message: Is used in place of the exception's own.

    Attributes:
        error: The exception that was passed in.
        reply: The message that carries the error to the guest.
    """

    def __init__(self, error: BaseException, message: str | None = None) -> None:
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
        message = without_url_secrets(str(error) if message is None else message)
        message = sendable(cut(message, bounds.MESSAGE_LENGTH))
        self.error = error
        self.reply = Raise(type(error).__name__, base, message)
        super().__init__(f"{type(error).__name__}: {message}")


class EndSnippet(SandboxError):
    """A handler raises this to end the snippet at a call, whatever the snippet catches.

    The run has no error, and its variables are kept.
    """


class SuspendCall(SandboxError):
    """A handler raises this to leave a call in flight, unanswered.

    Once the snippet can only wait for such calls, its run raises `Suspended`. The handler gets the
    call again when the run is continued.
    """


class SnippetCall(NamedTuple):
    """One call from a snippet. Its arguments are plain data, and are not to be trusted."""

    name: str
    """The function that was called, which is a key of the handler's `interface.functions`."""
    args: list[Any]
    """The positional arguments."""
    kwargs: dict[str, Any]
    """The keyword arguments. A call from Lua has none."""
    number: int
    """Counts the run's calls from 1. It is the same when the call is made again."""
    again: bool
    """Whether the run is being continued, and a handler may have had this call before."""


class FinishedCall(NamedTuple):
    """A call of the previous snippet, with its answer."""

    call: SnippetCall
    """The call as the snippet made it."""
    result: Any
    """Its value as plain data, or `None` if it failed."""
    error: str | None
    """The type and the message of its error, or `None` if it succeeded."""

    def described(self, arguments: dict[str, Any] | None) -> dict[str, Any]:
        """Return the call as `last_calls()` gives it.

        Args:
            arguments: Its arguments by their parameters' names, or `None` if those are not known.
        """
        if arguments is None:
            arguments = {"args": self.call.args, **self.call.kwargs}
        answer = {"result": self.result} if self.error is None else {"error": self.error}
        return {"name": self.call.name, "arguments": arguments, **answer}


class CallHandler(Protocol):
    """Defines the host's names for one run of a `Session`, and answers the calls to them."""

    @property
    def interface(self) -> Interface:
        """The names that the snippet can call. A call to any other name kills its process."""

    async def call(self, call: SnippetCall) -> object:
        """Answer one call. It is in the session's `log` by now, with all that led to it.

        A snippet may have several calls in flight. Each then runs in a task of its own, which is
        cancelled if the snippet gives up the call or ends without its answer.

        Args:
            call: The function's name, and the arguments.

        Returns:
            The call's value. The snippet gets a plain copy of it.

        Raises:
            CallFailed: To raise an error inside the snippet.
            SuspendCall: To leave the call unanswered until the run is continued.
            EndSnippet: To end the snippet. Any other exception kills the snippet's process, and
                is then raised by `Session.run`.
        """

    async def on_answered(self, number: int) -> None:
        """React to a call's value or error being in the session's `log`.

        The snippet gets the answer after this has returned.

        Args:
            number: The `number` of the call.
        """

    async def last_calls(self, calls: list[FinishedCall]) -> list[dict[str, Any]]:
        """Make the value that a snippet gets from `last_calls()`.

        Args:
            calls: The calls of the previous snippet that had finished, in the order they began.

        Raises:
            CallFailed: To raise an error inside the snippet.
        """

    def on_kill(self) -> None:
        """React to the snippet being killed after it has made a call.

        The session calls this at once, without waiting for a cancelled `call` to unwind, so that
        the handler can stop any other work that it started for the snippet.
        """
