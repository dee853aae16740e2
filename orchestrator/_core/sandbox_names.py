"""The names that exist in an agent's sandbox."""

from collections.abc import Mapping

from orchestrator._core import agent_tool
from orchestrator._model import tool_docs
from orchestrator._records.text import listed
from orchestrator._spec.agent_spec import AgentSpec, SubAgentSpec
from orchestrator._spec.tools import Function, Language
from sandbox.embedding import HostFunction, Interface, in_slices


class SandboxNames:
    def __init__(self, spec: AgentSpec, language: Language) -> None:
        self.spec = spec
        self.language = language
        self.tools = {f.name: f for tool in spec.tools for f in tool.functions}
        self.sequential_holders = {
            f.name: tool.holder
            for tool in spec.tools
            if "sequential" in tool.marks
            for f in tool.functions
        }
        """For the functions that must not overlap others of their namespace, that namespace."""
        self.questions = {
            f.name for tool in spec.tools if tool.asks_a_person for f in tool.functions
        }
        """The tools that put a question to a person."""
        if spec.config.tool_docs == "on_demand":
            self.tools["help"] = HostFunction("help", self._help)
        self.interface = _interface(spec, self.tools)

    async def _help(self, name: str | None = None) -> str:
        return await in_slices(tool_docs.look_up, self.spec, self.language, name)


def _interface(spec: AgentSpec, tools: Mapping[str, Function]) -> Interface:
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
