"""An agent's sandbox, and the running of one snippet in it."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator._definitions.errors import ConfigError
from orchestrator._definitions.plan import Plan
from orchestrator._definitions.text import as_text
from orchestrator._definitions.trace import Node
from orchestrator._delegating import prelude
from orchestrator._delegating.caller import Caller
from orchestrator._delegating.frame import PREVIEW, Frame
from orchestrator._delegating.jobs import end_all
from orchestrator._delegating.protocols import Script
from orchestrator._runtime.dispatcher import Dispatcher
from orchestrator._runtime.toolkit import Toolkit
from sandbox import Limits, Result, SandboxError, SnippetError
from sandbox._host.image import choose_image
from sandbox._host.session import Session
from sandbox._host.variables import Variables

Guard = Callable[[str, Frame], Awaitable[str | None]]
"""Gives the reason to deny some code, if there is one."""
_NAMES_KEPT = 100
KILLED = ("timeout", "memory", "crashed")
_PRELUDES = {
    "lua": Path(prelude.__file__).with_name("agent_tool.lua"),
    "python": Path(prelude.__file__).with_name("agent_tool.py"),
}


@dataclass(frozen=True)
class Snippet:
    """A snippet that has run."""

    result: Result
    node: Node
    finished: bool
    """Whether it called `finish`."""
    value: Any


class Workbench:
    def __init__(self, context: Mapping[str, Any]) -> None:
        self._context = context
        self._toolkit: Toolkit | None = None
        self._session: Session | None = None

    def equip(self, plan: Plan) -> None:
        """Give it an agent's tools and settings. A notebook changes them from cell to cell."""
        if self._toolkit and self._toolkit.plan is plan:
            return
        config = plan.config
        if not (language := config.language):
            raise ConfigError(f'{plan.name} runs no code: pass language="lua" or "python"')
        imports = config.allow_imports if language == "python" else ()
        with _as_our_error():
            image = choose_image(language, config.isolation, imports, _PRELUDES[language])
        limits = Limits(timeout=config.sandbox_timeout, memory=config.sandbox_memory)
        self._toolkit = Toolkit(plan, language)
        if self._session:
            self._session.redeclare(image, self._toolkit.interface, limits)
        else:
            self._session = Session(image, self._toolkit.interface, limits)

    async def run(self, script: Script, guard: Guard, caller: Caller, frame: Frame) -> Snippet:
        assert self._session and self._toolkit
        shown = as_text(script.code, 10 * PREVIEW)
        with frame.child("snippet", self._toolkit.language, shown) as inner:
            await frame.run.gate.admit_snippet()
            host = Dispatcher(self._toolkit, self._context, caller, inner)
            if script.guarded and (denial := await guard(script.code, inner)):
                result = Result(error=SnippetError("refused", f"The code was not run: {denial}"))
            else:
                with _as_our_error():
                    result = await self._session.run(script.code, host, script.inputs)
            value = host.answer.value if host.answer else result.value
            inner.node.output = result.output
            inner.node.details["assigned"] = result.assigned[:_NAMES_KEPT]
            if result.error:
                inner.node.fail(result.error.kind, str(result.error))
            elif value is not None:
                inner.node.result = as_text(value, PREVIEW)
            if result.error and result.error.kind in KILLED:
                await end_all(inner.work)
            if frame.run.journal:
                await self._session.settle()
        return Snippet(result, inner.node, bool(host.answer), value)

    @property
    def variables(self) -> Variables | None:
        return self._session.variables if self._session else None

    def restore(self, plan: Plan, variables: Variables) -> None:
        if variables.language != plan.config.language:
            raise ConfigError(
                f"this conversation's variables are {variables.language.title()}'s, and "
                f'{plan.name} no longer writes that: resume it with language="{variables.language}"'
            )
        self.equip(plan)
        assert self._session
        self._session.adopt(variables)

    async def rest(self) -> None:
        if self._session:
            await self._session.park()

    def clear(self) -> None:
        """End the process, and forget the variables."""
        if self._session:
            self._session.reset()


@contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        raise ConfigError(str(error)) from error
