"""Routes a snippet's calls to a tool, to `AgentTool` or to `finish`, and lists its last ones."""

from contextlib import suppress
from typing import Any, NoReturn

from orchestrator._core.code.agent_tool import AgentTool
from orchestrator._core.code.sandbox_names import SandboxNames
from orchestrator._core.code.written_calls import finishing_value
from orchestrator._core.delegation.delegator import Delegator
from orchestrator._core.tree.checkpoints import Action, FinishedPart
from orchestrator._core.tree.scope import Scope
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.errors import Paused
from orchestrator._records.outcome import Ok
from orchestrator._records.text import as_json, as_text
from orchestrator._records.trace import PREVIEW_LENGTH
from orchestrator._spec.declarations.tools import ValueWithNote
from orchestrator._spec.validation.inputs import by_name
from sandbox import Media
from sandbox.embedding import (
    CallFailed,
    EndSnippet,
    FinishedCall,
    HostFunction,
    ImageLimits,
    Session,
    SnippetCall,
    SuspendCall,
    cut,
    in_slices,
    pause,
)

_NOTES_LENGTH = 100_000


class SnippetCalls:
    """Answers the calls of one snippet. This is the sandbox's `CallHandler` for an agent."""

    def __init__(
        self,
        names: SandboxNames,
        session: Session,
        delegator: Delegator,
        scope: Scope,
        action: Action,
    ) -> None:
        self.interface = names.interface
        self.answer: Ok | None = None
        """What the snippet gave to `finish`."""
        self.notes = ""
        """What tools said beside their values. It is shown with the snippet's output."""
        self.media: list[Media] = []
        """The media that came with those notes."""
        self._names = names
        self._session = session
        self._scope = scope
        self._delegator = delegator
        self._action = action
        self._pending: dict[int, list[ApprovalRequest]] = {}

    async def call(self, call: SnippetCall) -> object:
        if call.name == "finish":
            self._finish(call.args, call.kwargs)
        id = self._action.call_id(call.number)
        self._action.record_progress()
        try:
            with self._scope.host_call.resumption.guard():
                if call.name in self._names.tools:
                    return await self._call_tool(call, id)
                agent_tool = AgentTool(
                    self._names.spec, self._session, self._delegator, self._scope, id
                )
                return await agent_tool.dispatch(call.name, call.args, call.kwargs)
        except Paused as paused:
            self._pending[call.number] = paused.pending
            raise SuspendCall from None

    async def on_answered(self, number: int) -> None:
        self._scope.host_call.resumption.close()
        self._delegator.records.forget(self._action.call_id(number))
        self._action.record_progress()
        self._scope.run.checkpointer.save_soon()  # any further call is saved before it begins

    async def last_calls(self, calls: list[FinishedCall]) -> list[dict[str, Any]]:
        parts = self._delegator.records.finished_parts(but_of=self._action.id)
        return await in_slices(described_calls, calls, parts, self._names)

    async def take_pending(self, suspended: list[int]) -> list[ApprovalRequest]:
        """List what the suspended calls wait for, and give up those that the snippet cancelled."""
        await self._delegator.records.give_up(but={*map(self._action.call_id, suspended)})
        pending, self._pending = self._pending, {}
        return [request for number in suspended for request in pending[number]]

    def on_kill(self) -> None:
        for work in list(self._scope.background):
            work.abort()

    def _finish(self, args: list[Any], kwargs: dict[str, Any]) -> NoReturn:
        try:
            self.answer = Ok(finishing_value(args, kwargs))
        except TypeError as error:
            raise CallFailed(error) from None
        raise EndSnippet

    async def _call_tool(self, call: SnippetCall, id: str) -> object:
        tool = self._names.tools[call.name]
        shown = as_json([*call.args, call.kwargs] if call.kwargs else call.args, PREVIEW_LENGTH)
        details: dict[str, Any] = {"asks_a_person": True} if tool.asks_a_person else {}
        with self._scope.child("tool", call.name, shown, id, **details) as scope:
            value = await self._names.caller.call(tool, call, scope, self._delegator.records)
            if isinstance(value, ValueWithNote):
                self._add_note(f"{call.name} also said: {value.note}")
                self.media = ImageLimits().select([*self.media, *value.media])
                value = value.value
            scope.node.result = as_text(value, PREVIEW_LENGTH)
        return value

    def _add_note(self, note: str) -> None:
        if len(self.notes) < _NOTES_LENGTH:
            self.notes += f"{cut(note, _NOTES_LENGTH)}\n"
            if len(self.notes) >= _NOTES_LENGTH:
                self.notes += "(Anything more that tools said is left out.)\n"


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
    return ending | dict(zip(("files", "removed"), files, strict=False))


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
