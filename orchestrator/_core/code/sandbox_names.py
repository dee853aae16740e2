"""The names that exist in an agent's sandbox."""

from collections.abc import Iterable

from orchestrator._core.code import agent_tool
from orchestrator._core.code.written_calls import WrittenCalls
from orchestrator._core.tools.tool_calls import ListedFunction, ToolCaller
from orchestrator._model.prompts import tool_help
from orchestrator._records.text import listed
from orchestrator._spec.declarations.tools import Language, ToolHook
from orchestrator._spec.reading.agent_spec import AgentSpec, SubAgentSpec
from sandbox.embedding import ENDS_SNIPPET, CallCheck, HostFunction, Interface, in_slices

_MOST_TOOLS_IN_A_HINT = 50


class SandboxNames:
    def __init__(self, spec: AgentSpec, language: Language, hook: ToolHook | None) -> None:
        self.spec = spec
        self.language = language
        self.tools = {f.name: ListedFunction.of(f, t) for t in spec.tools for f in t.functions}
        if spec.config.tool_docs == "on_demand":
            self.tools["help"] = ListedFunction(HostFunction("help", self._help), is_built_in=True)
        self.caller = ToolCaller(language, spec.config.dataframes and language == "python", hook)
        self.interface = _interface(spec, self.tools)
        mistakes_in = WrittenCalls(spec, language, self.tools).mistakes_in
        built_in = [name for name, tool in self.tools.items() if tool.is_built_in]
        self.call_check = CallCheck(mistakes_in, harmless=["finish", *built_in])
        self.can_have_effects = bool(spec.tools or spec.sub_agents)

    async def _help(self, name: str | None = None) -> str:
        return await in_slices(tool_help.look_up, self.spec, self.language, name)


def _interface(spec: AgentSpec, tools: Iterable[str]) -> Interface:
    functions: dict[str, str | None] = dict.fromkeys(["finish", *tools])
    if spec.config.language == "python":
        functions["finish"] = ENDS_SNIPPET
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
