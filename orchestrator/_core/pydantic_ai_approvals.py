"""Asks for approval of a pydantic-ai agent's tool calls, in the same way as for our own tools."""

from collections.abc import Mapping

from pydantic_ai import DeferredToolResults, ToolDenied
from pydantic_ai.messages import ToolCallPart

from orchestrator._core.approvals import require_approval
from orchestrator._core.call_records import CallRecords
from orchestrator._core.scope import Scope
from orchestrator._core.turn_state import CONTRACTS, TurnState
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.errors import CancelCall, Paused
from orchestrator._records.text import as_json
from orchestrator._records.trace import PREVIEW_LENGTH
from orchestrator._spec.marks import ApprovalRule

_ALWAYS = [ApprovalRule(when=None, only=None)]


async def decide(
    calls: Mapping[int, ToolCallPart], state: TurnState, turn: Scope
) -> DeferredToolResults:
    """Return a decision on each call, or raise `Paused` while any still waits for a person.

    `calls` are from one response, by their positions in it. pydantic-ai takes all their decisions
    at once, so those that come early are kept in the calls' records.
    """
    results = DeferredToolResults()
    pending: list[ApprovalRequest] = []
    async with state.action(CONTRACTS) as action:
        action.record_progress()
        for position, call in calls.items():
            try:
                denial = await _denial_of(call, action.call_id(position), state.records, turn)
            except Paused as paused:
                pending += paused.pending
            else:
                results.approvals[call.tool_call_id] = ToolDenied(denial) if denial else True
        if pending:
            raise Paused(pending)
    return results


def was_shown(position: int, state: TurnState) -> bool:
    """Say whether the call at this position was put to a person, and is known not to have run."""
    return state.records.get(f"{state.progress.action}-{position}").shown is not None


async def _denial_of(call: ToolCallPart, id: str, records: CallRecords, turn: Scope) -> str | None:
    record, arguments = records.get(id), call.args_as_dict()
    if record.finished:
        return str(record.finished.result)
    if record.approved:
        return None
    try:
        shown = as_json([arguments], PREVIEW_LENGTH)
        with turn.child("tool", call.tool_name, shown, only_its_approval=True) as scope:
            scope.call_id = id
            await require_approval(_ALWAYS, lambda: arguments, scope, records)
    except Paused:
        raise
    except CancelCall as cancel:
        await records.finish(id, call.tool_name, None, cancel.reason.message)
        return cancel.reason.message
    return None
