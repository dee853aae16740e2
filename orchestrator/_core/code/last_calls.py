"""Describes the finished calls of an agent's previous snippet, for `last_calls()`."""

from contextlib import suppress
from typing import Any

from orchestrator._core.code.agent_tool import AgentTool
from orchestrator._core.code.sandbox_names import SandboxNames
from orchestrator._core.tree.checkpoints import FinishedPart
from orchestrator._spec.schemas.inputs import by_name
from sandbox.embedding import FinishedCall, HostFunction, SnippetCall, pause


def described_calls(
    calls: list[FinishedCall], parts: list[FinishedPart], names: SandboxNames
) -> list[dict[str, Any]]:
    """`parts` are the sub-agents that had finished in a `gather` or `parallel` that had not."""
    described = []
    for finished in calls:
        pause()
        described.append(each := finished.described(_arguments_of(finished.call, names)))
        if "result" in each and _gives_an_outcome(finished.call.name, names):
            each |= _unwrapped(each.pop("result"))
    return described + [
        {"name": name, "arguments": arguments, **_unwrapped(pair)}
        for name, arguments, pair in parts
    ]


def _gives_an_outcome(name: str, names: SandboxNames) -> bool:
    return names.interface.functions.get(name) in ("outcome", "call", "parallel", "and_then")


def _unwrapped(pair: list[Any]) -> dict[str, Any]:
    status, value, *files = pair
    ending = (
        {"result": value} if status == "ok" else {"error": "{error}: {message}".format(**value)}
    )
    return ending | {"files": files[0]} if files else ending


def _arguments_of(call: SnippetCall, names: SandboxNames) -> dict[str, Any] | None:
    namespace, _, member = call.name.partition(".")
    listed, sub_agent = names.tools.get(call.name), names.spec.sub_agents.get(namespace)
    with suppress(TypeError, AttributeError, KeyError):
        if sub_agent:
            return by_name(sub_agent.contracts[member].inputs.json, call.args, call.kwargs)
        if not listed:
            method = HostFunction(call.name, getattr(AgentTool, member))
            return dict([*method.signature.by_name([None, *call.args], call.kwargs).items()][1:])
        if isinstance(listed.function, HostFunction):
            return listed.function.name_arguments(call, names.language)
        return by_name(listed.function.inputs, call.args, call.kwargs)
    return None  # they did not fit, or the function is gone
