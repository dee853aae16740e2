"""The names that exist in an agent's sandbox."""

from collections.abc import Mapping

from orchestrator._definitions.plan import Plan, Site
from orchestrator._definitions.text import listed
from orchestrator._definitions.tools import Function
from orchestrator._delegating import agent_tool
from orchestrator._runtime import manual
from sandbox._host.functions import HostFunction, namespace_usage
from sandbox._wire.messages import Interface, Language


class Toolkit:
    def __init__(self, plan: Plan, language: Language) -> None:
        self.plan = plan
        self.language = language
        self.functions = {f.name: f for tool in plan.tools for f in tool.functions}
        self.questions = {
            f.name for tool in plan.tools if tool.asks_a_person for f in tool.functions
        }
        if plan.config.tool_docs == "on_demand":
            self.functions["help"] = HostFunction("help", self._help)
        self.interface = _interface(plan, self.functions)

    async def _help(self, name: str | None = None) -> str:
        return manual.look_up(self.plan, self.language, name)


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
