"""A tool through which a snippet asks a person."""

import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio

from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.marks import idempotent
from sandbox.embedding import PerProcess, call_function

POLL_INTERVAL = 0.02
_asking = PerProcess(threading.Lock)  # questions can come from several event loops


class HumanTool:
    """A person whom you can ask."""

    # The docstrings of the class and of `ask` go into the prompt, so they speak to the model.
    def __init__(self, handler: Callable[[str], str | Awaitable[str]] | None = None) -> None:
        """List this in an agent's `tools`, and its snippets get `HumanTool.ask(question)`.

        Args:
            handler: Takes the question and returns the answer. If it is async, it is cancelled to
                withdraw the question. `orchestrator.human` has one for a terminal and one for a
                notebook. With no handler, a question pauses the tree until `chat.answer`.

        Raises:
            ConfigError: The handler is not callable.
        """
        if not (handler is None or callable(handler)):
            raise ConfigError(f"HumanTool takes a function of the question, not {handler!r}")
        self._handler = handler
        self.pauses = handler is None

    @idempotent
    async def ask(self, question: str) -> str:
        """Ask, and wait for the answer. The wait may count against your snippet's time."""
        if self._handler is None:
            raise ConfigError("only an agent's snippet can ask a HumanTool that has no handler")
        answer: str = await call_function(self._handler, [question], {})
        return answer


@asynccontextmanager
async def one_question_at_a_time() -> AsyncIterator[None]:
    """Wait until the person has no other question, and tell them if this one is withdrawn."""
    asking = _asking.get()
    while not asking.acquire(blocking=False):
        await anyio.sleep(POLL_INTERVAL)
    try:
        yield
    except anyio.get_cancelled_exc_class():
        print("\n(The question was withdrawn.)", file=sys.stderr, flush=True)
        raise
    finally:
        asking.release()
