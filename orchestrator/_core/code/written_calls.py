"""Finds the sure mistakes in the calls of a snippet that has yet to run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

from orchestrator._core.code.agent_tool import AgentTool, DelegationError, target_named
from orchestrator._core.tools.tool_calls import ListedFunction
from orchestrator._spec.declarations.tools import Language
from orchestrator._spec.reading.agent_spec import AgentSpec, Target
from sandbox.embedding import UNKNOWN, HostFunction, WrittenCall, pause

_ID_PREFIX = "agent_"
# The prelude takes these functions' arguments, and passes others on to the host.
_IN_THE_PRELUDE = {
    "pipeline": ("steps",),
    "then": ("outcome", "agent", "task"),
    "and_then": ("outcome", "agent", "task"),
}


@dataclass(frozen=True)
class WrittenCalls:
    """Gives each call to the binding that it would meet in a run."""

    spec: AgentSpec
    language: Language
    tools: Mapping[str, ListedFunction]

    def mistakes_in(self, call: WrittenCall) -> list[str]:
        tool = self.tools.get(call.name)
        try:
            if tool and isinstance(tool.function, HostFunction):
                return tool.function.mistakes_in(call, self.language)
            if call.name.startswith("AgentTool."):
                found = (self._mistake_in_task(*each) for each in _tasks_in(call))
                return list(filter(None, found))
            if call.has_more or (call.args == [UNKNOWN] and not call.kwargs):
                return []  # one map may hold all the arguments
            if call.name == "finish":
                finishing_value(call.args, call.kwargs)
            elif not tool:
                _check_contract(target_named(self.spec, call.name), call.args, call.kwargs)
            elif not isinstance(tool.function, HostFunction):
                tool.function.arguments.check_ahead(call.args, call.kwargs)
        except TypeError as error:
            return [str(error)]
        return []

    def _mistake_in_task(self, agent: Any, task: Any) -> str | None:
        pause()
        if agent == UNKNOWN or (isinstance(agent, str) and agent.startswith(_ID_PREFIX)):
            return None
        try:
            target = target_named(self.spec, agent)
            if task != UNKNOWN:
                _check_contract(target, [task], {})
        except (DelegationError, TypeError) as error:
            return str(error)
        return None


def _check_contract(target: Target, args: list[Any], kwargs: dict[str, Any]) -> None:
    if target.contract:
        target.contract.inputs.bind(target.name, args, kwargs, ahead=True)


def _tasks_in(call: WrittenCall) -> Iterator[tuple[Any, Any]]:
    """Yield each agent that a call to `AgentTool` names, and its task, or raise `TypeError`."""
    member = call.name.partition(".")[2]
    if member in _IN_THE_PRELUDE:
        given = dict(zip(_IN_THE_PRELUDE[member], call.args, strict=False)) | call.kwargs
    else:
        function = HostFunction(call.name, MethodType(getattr(AgentTool, member), object()))
        bind = function.signature.by_name if call.has_more else function.bind
        given = bind(call.args, call.kwargs)
    if "agent" in given and not (member == "budget" and given["agent"] is None):
        takes_a_task = member not in ("budget", "start_link")
        task = given.get("task", UNKNOWN if call.has_more else None)
        yield given["agent"], task if takes_a_task else UNKNOWN
    pairs = given.get("tasks", given.get("steps"))
    for pair in pairs if isinstance(pairs, list) else ():
        if isinstance(pair, dict) and 2 in pair:  # a Lua list with a nil
            yield pair.get(1), pair[2]
        elif isinstance(pair, list) and pair:
            yield pair[0], pair[1] if len(pair) > 1 else None


def finishing_value(args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Bind the arguments of `finish`, before a run or in one."""
    if len(args) + len(kwargs) > 1 or kwargs.keys() - {"value"}:
        raise TypeError("finish takes one value: put several in a list or a map")
    return args[0] if args else kwargs.get("value")
