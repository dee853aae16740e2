"""Takes a pydantic-ai agent's tool calls through approval, as our own go."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic_ai import ApprovalRequired, DeferredToolResults, RunContext, ToolDenied
from pydantic_ai.messages import ToolCallPart

from orchestrator._core.conversation.turn_state import CONTRACTS, TurnState
from orchestrator._core.tools.tool_calls import approved_arguments
from orchestrator._core.tree.approvals import begin_call, have_changed, packed, require_approval
from orchestrator._core.tree.corrections import corrected
from orchestrator._core.tree.scope import Scope
from orchestrator._interop.tools import checked_arguments
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.errors import CancelCall, Paused
from orchestrator._records.text import as_json
from orchestrator._records.trace import PREVIEW_LENGTH
from orchestrator._spec.declarations.marks import ALWAYS
from orchestrator._spec.validation.checked_arguments import CheckedArguments, Values
from sandbox.embedding import unpack


class CallApprovals:
    """The approvals of one turn. Those of one response are one action, until its calls have begun.

    pydantic-ai takes all of a response's decisions at once, so those that come early are kept in
    the calls' records.
    """

    def __init__(self, state: TurnState, turn: Scope) -> None:
        self._state = state
        self._records = state.records
        self._turn = turn
        self._validated: dict[str, CheckedArguments] = {}
        """The arguments of this step's calls, by pydantic-ai's ids for those."""
        self._approved: dict[str, str] = {}
        """Maps pydantic-ai's id of each approved call that has yet to begin to ours."""

    def note(self, run: RunContext[Any], call: ToolCallPart, values: Values) -> CheckedArguments:
        """Keep what pydantic-ai has made of a call's arguments, which is what a person is shown."""
        assert run.tool_manager and run.tool_manager.tools
        tool, sent = run.tool_manager.tools[call.tool_name], call.args_as_dict()
        arguments = checked_arguments(tool, sent, values, run.validation_context)
        self._validated[call.tool_call_id] = arguments
        return arguments

    def was_shown(self, position: int) -> bool:
        """Say whether the call at this position was put to a person, and has not begun."""
        record = self._records.get(f"{self._state.progress.action}-{position}")
        return record.shown is not None and not record.ended

    async def decide(self, calls: Mapping[int, ToolCallPart]) -> DeferredToolResults:
        """Return a decision on each call, or raise `Paused` while any still waits for a person.

        `calls` are from one response, by their positions in it.
        """
        results, action = DeferredToolResults(), self._state.begin_action(CONTRACTS)
        pending: list[ApprovalRequest] = []
        approved: list[Scope] = []
        action.record_progress()
        for position, call in calls.items():
            try:
                denial = await self._denial_of(call, action.call_id(position), approved)
            except Paused as paused:
                pending += paused.pending
            else:
                results.approvals[call.tool_call_id] = ToolDenied(denial) if denial else True
        if pending:
            for scope in approved:
                await begin_call(scope, self._records, approved=True)
            raise Paused(pending)
        return results

    async def arguments_for(
        self, run: RunContext[Any], call: ToolCallPart, values: Values
    ) -> CheckedArguments:
        """Return what a call runs with. If a person saw something else, they are asked again."""
        arguments = self.note(run, call, values)
        if not (id := self._approved.get(call.tool_call_id)):
            return arguments
        if kept := self._records.checked.get(id):
            return kept[1]
        shown = self._records.get(id).shown or b""
        arguments = arguments.as_shown(shown)
        if await have_changed(shown, await packed(arguments.show)):
            self._validated[call.tool_call_id] = arguments
            raise ApprovalRequired
        return arguments

    async def begin(self, call: ToolCallPart, scope: Scope) -> None:
        """Save that a call begins, if it is one that a person has approved."""
        if id := self._approved.pop(call.tool_call_id, None):
            scope.call_id = id
            await begin_call(scope, self._records, approved=True, ended=True)

    async def end_step(self) -> None:
        self._validated, self._approved = {}, {}
        if self._state.progress.action:
            await self._state.end_action()

    async def _denial_of(self, call: ToolCallPart, id: str, approved: list[Scope]) -> str | None:
        records = self._records
        if records.get(id).ended:  # it ran after its approval, and has asked for another
            revision = records.get(id).revision + 1
            records.drop(id)
            records.update(id, revision=revision)
        if finished := records.get(id).finished:
            return str(finished.result)
        if records.get(id).approved and call.tool_call_id not in self._validated:
            self._approved[call.tool_call_id] = id
            return None
        try:
            shown = as_json([call.args_as_dict()], PREVIEW_LENGTH)
            details: dict[str, Any] = {"only_its_approval": True, "call": call.tool_call_id}
            with self._turn.child("tool", call.tool_name, shown, **details) as scope:
                scope.call_id = id
                await self._require_approval(call, scope)
                await corrected(None, _refuse_corrections, lambda _: {}, scope, records)
                scope.node.details["approved"] = True
        except Paused:
            raise
        except CancelCall as cancel:
            self._turn.host_call.resumption.close()
            await records.finish(id, call.tool_name, None, cancel.reason.message)
            return cancel.reason.message
        self._approved[call.tool_call_id] = id
        approved.append(scope)
        return None

    async def _require_approval(self, call: ToolCallPart, scope: Scope) -> None:
        if arguments := self._validated.get(call.tool_call_id):

            async def check() -> CheckedArguments:
                return arguments

            await approved_arguments(call.tool_name, check, ALWAYS, scope, self._records)
            return
        # After a pause, pydantic-ai validates a call only once it has been approved.
        shown = self._records.get(scope.call_id).shown
        show = partial(unpack, shown) if shown else call.args_as_dict
        await require_approval(ALWAYS, show, scope, self._records)


def _refuse_corrections(call: None, changes: Values) -> None:
    # After a pause, pydantic-ai validates a call only once the decision has been used up.
    raise TypeError("a pydantic-ai agent's own call cannot be changed, so deny it with a reason")
