"""An agent's sandbox: the names that exist in it, and what happens when a snippet calls them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator._definitions.errors import ConfigError, OutcomeError, Refusal
from orchestrator._definitions.plan import Plan, Site
from orchestrator._definitions.text import as_json, as_text, listed
from orchestrator._definitions.trace import Node
from orchestrator._delegating import agent_tool, prelude
from orchestrator._delegating.agent_tool import AgentTool
from orchestrator._delegating.caller import Caller
from orchestrator._delegating.frame import PREVIEW, Frame
from orchestrator._delegating.jobs import end_all
from sandbox import Limits, Result, SandboxError
from sandbox._host.calls import CallFailed, EndSnippet
from sandbox._host.functions import HostFunction, namespace_usage
from sandbox._host.image import choose_image
from sandbox._host.session import Session
from sandbox._wire.messages import Interface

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
    def __init__(self, plan: Plan, context: Mapping[str, Any]) -> None:
        config = plan.config
        if config.language is None:
            raise ConfigError(f'{plan.name} runs no code: pass language="lua" or "python"')
        self.plan = plan
        self.context = context
        self.language = config.language
        self.tools = {function.name: function for t in plan.tools for function in t.functions}
        imports = config.allow_imports if config.language == "python" else ()
        with _as_our_error():
            image = choose_image(self.language, config.isolation, imports, _PRELUDES[self.language])
        limits = Limits(timeout=config.sandbox_timeout, memory=config.sandbox_memory)
        self.session = Session(image, _interface(plan), limits)

    async def run(
        self, code: str, inputs: Mapping[str, Any] | None, caller: Caller, frame: Frame
    ) -> Snippet:
        shown = as_text(code, 10 * PREVIEW)
        with frame.child("snippet", self.language, shown) as inner:
            await frame.run.gate.admit_snippet()
            host = _Host(self, caller, inner)
            with _as_our_error():
                result = await self.session.run(code, host, inputs)
            value = host.final[0] if host.final else result.value
            inner.node.output = result.output
            if result.error:
                inner.node.fail(result.error.kind, str(result.error))
            elif value is not None:
                inner.node.result = as_text(value, PREVIEW)
            if result.error and result.error.kind in KILLED:
                await end_all(inner.work)
        return Snippet(result, inner.node, bool(host.final), value)


class _Host:
    """Answers one snippet's calls."""

    def __init__(self, bench: Workbench, caller: Caller, frame: Frame) -> None:
        self._bench = bench
        self._frame = frame
        self._agent_tool = AgentTool(bench.plan, caller, frame)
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

    async def _call_tool(
        self, tool: HostFunction, args: list[Any], kwargs: dict[str, Any]
    ) -> object:
        shown = as_json([*args, kwargs] if kwargs else args, PREVIEW)
        with (
            self._frame.child("tool", tool.name, shown) as frame,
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


def _interface(plan: Plan) -> Interface:
    functions = {f"AgentTool.{name}": adapter for name, adapter in agent_tool.FUNCTIONS.items()}
    functions["finish"] = None
    namespaces = {"AgentTool": namespace_usage("AgentTool", list(agent_tool.FUNCTIONS))}
    for tool in plan.tools:
        functions |= dict.fromkeys(function.name for function in tool.functions)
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
