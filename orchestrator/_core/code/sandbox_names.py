"""The names that exist in an agent's sandbox."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Self, cast

from orchestrator._core.code import agent_tool
from orchestrator._model.prompts import tool_help
from orchestrator._records.text import listed
from orchestrator._spec.declarations.marks import ApprovalRule, options_in, rules_for
from orchestrator._spec.reading.agent_spec import AgentSpec, SubAgentSpec
from orchestrator._spec.reading.tools import Function, Language, Tool, original
from sandbox.embedding import HostFunction, Interface, in_slices

_MOST_TOOLS_IN_A_HINT = 50


@dataclass(frozen=True)
class ListedFunction:
    """A function, with what its marks and those of its entry in `tools` ask for."""

    function: Function
    approval_rules: Sequence[ApprovalRule] = ()
    is_idempotent: bool = True
    takes_turns: Sequence[object] = ()
    """Those of its namespace and of itself that are `sequential`, in the order of taking turns."""
    asks_a_person: bool = False
    timeout: float | None = None
    is_built_in: bool = False

    @classmethod
    def of(cls, function: Function, tool: Tool) -> Self:
        takes_turns = [tool.holder] if "sequential" in tool.marks else []
        if isinstance(function, HostFunction) and "sequential" in function.marks:
            takes_turns.append(function.function)
        return cls(
            function,
            rules_for(function.name.rpartition(".")[2], tool.marks, function.marks),
            "idempotent" in tool.marks or "idempotent" in function.marks,
            takes_turns,
            tool.asks_a_person,
            options_in(function.marks).timeout or options_in(tool.marks).timeout,
        )

    @property
    def pauses_for_an_answer(self) -> bool:
        if not self.asks_a_person:
            return False
        method = original(cast(HostFunction, self.function).function)
        return method.__name__ == "ask" and getattr(
            cast(MethodType, method).__self__, "pauses", False
        )


class SandboxNames:
    def __init__(self, spec: AgentSpec, language: Language) -> None:
        self.spec = spec
        self.language = language
        self.tools = {f.name: ListedFunction.of(f, t) for t in spec.tools for f in t.functions}
        if spec.config.tool_docs == "on_demand":
            self.tools["help"] = ListedFunction(HostFunction("help", self._help), is_built_in=True)
        self.interface = _interface(spec, self.tools)

    async def _help(self, name: str | None = None) -> str:
        return await in_slices(tool_help.look_up, self.spec, self.language, name)


def _interface(spec: AgentSpec, tools: Iterable[str]) -> Interface:
    functions: dict[str, str | None] = dict.fromkeys(["finish", *tools])
    namespaces: dict[str, str | None] = {}
    if spec.has_agent_tool:
        functions |= {f"AgentTool.{name}": how for name, how in agent_tool.FUNCTIONS.items()}
        namespaces["AgentTool"] = None
    namespaces |= {tool.name: None for tool in spec.tools if tool.is_namespace}
    for sub_agent in spec.sub_agents.values():
        functions |= {f"{sub_agent.name}.{name}": "outcome" for name in sub_agent.contracts}
        namespaces[sub_agent.name] = _usage(sub_agent)
    hints = [agent_tool.whom_it_may_call(spec)] if spec.sub_agents else []
    names = [name for tool in spec.tools for name in tool.global_names]
    if spec.config.tool_docs == "on_demand" and len(names) > _MOST_TOOLS_IN_A_HINT:
        hints.append('Find your tools with help("some words").')
    elif names:
        hints.append(f"Your tools: {listed(names)}.")
    return Interface(functions, namespaces, " ".join(hints))


def _usage(sub_agent: SubAgentSpec) -> str:
    ways = [f"AgentTool.call({sub_agent.name}, task)"] if sub_agent.takes_free_text else []
    ways += [f"{sub_agent.name}.{name}(...)" for name in sub_agent.contracts]
    return f"It is a sub-agent: use {' or '.join(ways) or 'another'}."
