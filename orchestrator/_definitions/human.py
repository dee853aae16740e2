from collections.abc import Awaitable, Callable

from orchestrator._definitions.errors import ConfigError
from sandbox._host.concurrency import invoke


class HumanTool:
    """A person whom you can ask."""

    # That docstring, and the one below, are written for the model.
    def __init__(self, handler: Callable[[str], str | Awaitable[str]]) -> None:
        """`handler` gets a question and gives the answer. An async one is cancelled to withdraw it.

        `orchestrator.human` has handlers for a terminal and for a notebook.
        """
        if not callable(handler):
            raise ConfigError(f"HumanTool takes a function of the question, not {handler!r}")
        self._handler = handler

    async def ask(self, question: str) -> str:
        """Ask, and wait for the answer. The wait counts against your snippet's time."""
        answer: str = await invoke(self._handler, [question], {})
        return answer
