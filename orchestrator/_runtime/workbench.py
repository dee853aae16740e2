"""An agent's sandbox: the names that exist in it, and what happens when a snippet calls them."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator._definitions.errors import ConfigError, OutcomeError, Refusal
from orchestrator._definitions.plan import Plan, Site
from orchestrator._definitions.text import as_json, as_text, listed
from orchestrator._definitions.tools import Function
from orchestrator._definitions.trace import Node
from orchestrator._delegating import agent_tool, prelude
from orchestrator._delegating.agent_tool import AgentTool
from orchestrator._delegating.caller import Caller
from orchestrator._delegating.frame import PREVIEW, Frame
from orchestrator._delegating.jobs import end_all
from orchestrator._delegating.protocols import Script
from orchestrator._runtime import manual
from sandbox import Limits, Result, SandboxError, SnippetError
from sandbox._host.calls import CallFailed, EndSnippet
from sandbox._host.functions import HostFunction, namespace_usage
from sandbox._host.image import choose_image
from sandbox._host.session import Session
from sandbox._wire.messages import Interface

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
        self.context = context
        self.plan: Plan | None = None
        self._session: Session | None = None

    def equip(self, plan: Plan) -> None:
        """Give it an agent's tools and settings. A notebook changes them from cell to cell."""
        if plan is self.plan:
            return
        config = plan.config
        if config.language is None:
            raise ConfigError(f'{plan.name} runs no code: pass language="lua" or "python"')
        self.plan, self.language = plan, config.language
        self.tools = {function.name: function for tool in plan.tools for function in tool.functions}
        self.questions = {
            f.name for tool in plan.tools if tool.asks_a_person for f in tool.functions
        }
        if config.tool_docs == "on_demand":
            self.tools["help"] = HostFunction("help", self._help)
        imports = config.allow_imports if config.language == "python" else ()
        with _as_our_error():
            image = choose_image(self.language, config.isolation, imports, _PRELUDES[self.language])
        limits = Limits(timeout=config.sandbox_timeout, memory=config.sandbox_memory)
        if self._session:
            self._session.redeclare(image, _interface(plan, self.tools), limits)
        else:
            self._session = Session(image, _interface(plan, self.tools), limits)

    async def run(self, script: Script, guard: Guard, caller: Caller, frame: Frame) -> Snippet:
        assert self._session and self.plan
        with frame.child("snippet", self.language, as_text(script.code, 10 * PREVIEW)) as inner:
            await frame.run.gate.admit_snippet()
            host = _Host(self, AgentTool(self.plan, caller, inner), inner)
            if denial := await guard(script.code, inner):
                result = Result(error=SnippetError("refused", f"The code was not run: {denial}"))
            else:
                with _as_our_error():
                    result = await self._session.run(script.code, host, script.inputs)
            value = host.final[0] if host.final else result.value
            inner.node.output = result.output
            inner.node.details["assigned"] = result.assigned[:_NAMES_KEPT]
            if result.error:
                inner.node.fail(result.error.kind, str(result.error))
            elif value is not None:
                inner.node.result = as_text(value, PREVIEW)
            if result.error and result.error.kind in KILLED:
                await end_all(inner.work)
        return Snippet(result, inner.node, bool(host.final), value)

    async def rest(self) -> None:
        if self._session:
            await self._session.park()

    def clear(self) -> None:
        """End the process, and forget the variables."""
        if self._session:
            self._session.reset()

    async def _help(self, name: str | None = None) -> str:
        assert self.plan
        return manual.look_up(self.plan, self.language, name)


class _Host:
    """Answers one snippet's calls."""

    def __init__(self, bench: Workbench, agent_tool: AgentTool, frame: Frame) -> None:
        self._bench = bench
        self._frame = frame
        self._agent_tool = agent_tool
        self.final: list[Any] = []

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> object:
        if name in self._bench.tools:
            return await self._call_tool(self._bench.tools[name], args, kwargs)
        if name != "finish":
            return await self._agent_tool.dispatch(name, args, kwargs)
        if len(args) + len(kwargs) > 1 or kwargs.keys() - {"value"}:
            raise CallFailed(TypeError("finish takes one value: put several in a list or a map"))
        self.final = [*args, *kwargs.values()] or [None]
        raise EndSnippet

    async def _call_tool(self, tool: Function, args: list[Any], kwargs: dict[str, Any]) -> object:
        shown = as_json([*args, kwargs] if kwargs else args, PREVIEW)
        details = {"asks_a_person": True} if tool.name in self._bench.questions else {}
        with (
            self._frame.child("tool", tool.name, shown, **details) as frame,
            frame.context(self._bench.context) as context,
        ):
            if tool.name in frame.run.paid_tools:
                await _admit(frame)
            value = await tool.call(args, kwargs, self._bench.language, context)
            frame.node.result = as_text(value, PREVIEW)
        return value

    def abandon(self) -> None:
        for work in list(self._frame.work):
            work.abort()


async def _admit(frame: Frame) -> None:
    try:
        await frame.admit_spending()
    except Refusal as refusal:
        raise CallFailed(OutcomeError(refusal.reason)) from None


@contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        raise ConfigError(str(error)) from error


def _interface(plan: Plan, tools: Mapping[str, Function]) -> Interface:
    functions: dict[str, str | None] = dict.fromkeys(["finish", *tools])
    namespaces = {}
    if plan.delegates:
        functions |= {f"AgentTool.{name}": how for name, how in agent_tool.FUNCTIONS.items()}
        namespaces["AgentTool"] = namespace_usage("AgentTool", list(agent_tool.FUNCTIONS))
    for tool in plan.tools:
        if tool.is_namespace:
            members = [function.name.partition(".")[2] for function in tool.functions]
            namespaces[tool.name] = namespace_usage(tool.name, members)
    for site in plan.sites.values():
        functions |= {f"{site.name}.{name}": "outcome" for name in site.contracts}
        namespaces[site.name] = _usage(site)
    hints = [agent_tool.whom_it_may_call(plan)] if plan.sites else []
    if plan.tools:
        hints.append(f"Your tools: {listed([tool.name for tool in plan.tools])}.")
    return Interface(functions, namespaces, " ".join(hints))


def _usage(site: Site) -> str:
    ways = [f"AgentTool.call({site.name}, task)"] if site.open else []
    ways += [f"{site.name}.{name}(...)" for name in site.contracts]
    return f"It is a sub-agent: use {' or '.join(ways) or 'another'}."
