"""The names that exist in an agent's sandbox."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Self, cast

from orchestrator._core import agent_tool
from orchestrator._model import tool_docs
from orchestrator._records.text import listed
from orchestrator._spec.agent_spec import AgentSpec, SubAgentSpec
from orchestrator._spec.marks import ApprovalRule, rules_for
from orchestrator._spec.tools import Function, Language, Tool, original
from sandbox.embedding import HostFunction, Interface, in_slices


@dataclass(frozen=True)
class ListedFunction:
    """A function, with what its marks and those of its entry in `tools` ask for."""

    function: Function
    approval_rules: Sequence[ApprovalRule] = ()
    is_idempotent: bool = True
    takes_turns: object = None
    """Its namespace, if no two functions of that may overlap."""
    asks_a_person: bool = False

    @classmethod
    def of(cls, function: Function, tool: Tool) -> Self:
        return cls(
            function,
            rules_for(function.name.rpartition(".")[2], tool.marks, function.marks),
            "idempotent" in tool.marks or "idempotent" in function.marks,
            tool.holder if "sequential" in tool.marks else None,
            tool.asks_a_person,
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
            self.tools["help"] = ListedFunction(HostFunction("help", self._help))
        self.interface = _interface(spec, self.tools)

    async def _help(self, name: str | None = None) -> str:
        return await in_slices(tool_docs.look_up, self.spec, self.language, name)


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
    if spec.tools:
        hints.append(f"Your tools: {listed([tool.name for tool in spec.tools])}.")
    return Interface(functions, namespaces, " ".join(hints))


def _usage(sub_agent: SubAgentSpec) -> str:
    ways = [f"AgentTool.call({sub_agent.name}, task)"] if sub_agent.takes_free_text else []
    ways += [f"{sub_agent.name}.{name}(...)" for name in sub_agent.contracts]
    return f"It is a sub-agent: use {' or '.join(ways) or 'another'}."
