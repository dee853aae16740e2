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
    for call, result, error in calls:
        pause()
        ending = {"result": result} if error is None else {"error": error}
        if _gives_an_outcome(call.name, names) and error is None:
            ending = _unwrapped(result)
        described.append({"name": call.name, "arguments": _arguments_of(call, names), **ending})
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


def _arguments_of(call: SnippetCall, names: SandboxNames) -> dict[str, Any]:
    namespace, _, member = call.name.partition(".")
    listed, sub_agent = names.tools.get(call.name), names.spec.sub_agents.get(namespace)
    with suppress(TypeError, AttributeError, KeyError):
        if sub_agent:
            return by_name(sub_agent.contracts[member].inputs.json, call.args, call.kwargs)
        if not listed:
            method = HostFunction(call.name, getattr(AgentTool, member))
            return dict([*method.signature.by_name([None, *call.args], call.kwargs).items()][1:])
        if isinstance(listed.function, HostFunction):
            signature = listed.function.signature
            given = signature.from_lua(call.args) if names.language == "lua" else call[1:3]
            return signature.by_name(*given)
        return by_name(listed.function.inputs, call.args, call.kwargs)
    return {"args": call.args, **call.kwargs}  # they did not fit, or the function is gone
