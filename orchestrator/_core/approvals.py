"""The one place where a call waits for a person. It pauses the tree, or asks `on_approval`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from orchestrator._core.call_records import CallRecords
from orchestrator._core.scope import Scope
from orchestrator._limits.tree_memory import cancelling_if_refused
from orchestrator._records.approvals import ApprovalRequest, Decision
from orchestrator._records.errors import CancelCall, Paused
from orchestrator._records.events import ApprovalRequested
from orchestrator._records.reason import Reason
from orchestrator._spec.marks import ApprovalRule
from sandbox.embedding import call_function, in_slices, pack, to_plain, unpack

DENIED = "denied"
CANNOT_PAUSE = Reason(
    DENIED,
    "This call needs a person, and nobody waits for a cast, so it cannot pause. Send the task with "
    "AgentTool.call instead.",
)
_CHANGED = Reason(
    DENIED, "The arguments are no longer those that were shown for approval, so nothing was run."
)


async def require_approval(
    rules: Sequence[ApprovalRule],
    show: Callable[[], dict[str, Any]],
    scope: Scope,
    records: CallRecords,
) -> None:
    """Return once the call at `scope` may run. Otherwise raise `Paused`, or `CancelCall` if denied.

    `show` gives the call's arguments by name. A call that has been shown to a person waits for the
    decision, whatever the rules have come to say since.
    """
    record = records.get(scope.call_id)
    if not (rules or record.shown):
        return
    shown = await packed(show)
    if record.shown is None:
        if not await _any_applies(rules, shown):
            return
        _keep(shown, scope, records)
    elif shown != record.shown:
        raise CancelCall(_CHANGED)
    if not record.approved:
        await _decision_on("approval", shown, scope)
        records.update(scope.call_id, approved=True)


async def ask_question(arguments: dict[str, Any], scope: Scope, records: CallRecords) -> str:
    """Return a person's answer to the question at `scope`, or raise as `require_approval` does."""
    shown = await packed(lambda: arguments)
    if records.get(scope.call_id).shown is None:
        _keep(shown, scope, records)
    return await _decision_on("question", shown, scope)


async def decided_in_place(cancel: CancelCall, caller: Scope) -> bool:
    """If an agent's call has paused on a worker, have `on_approval` decide on it."""
    pending = cancel.pending if isinstance(cancel, Paused) else []
    requests = [request for request in pending if request.kind == "approval"]
    if not (requests and (on_approval := caller.run.runtime.on_approval)):
        return False
    for request in requests:
        try:
            decision = await _ask_in_place(on_approval, request)
        except CancelCall as failure:
            decision = Decision(False, failure.reason.message)
        caller.host_call.decisions[request.id] = decision
    return True


async def _ask_in_place(on_approval: Callable[..., Any], request: ApprovalRequest) -> Decision:
    """Only `True` approves, so that a function which forgets to return anything denies."""
    try:
        verdict = await call_function(on_approval, [request], {})
    except Exception as error:
        raise CancelCall(Reason.raised("failed", "on_approval failed", error)) from error
    return Decision(verdict is True, verdict if isinstance(verdict, str) else "")


async def packed(show: Callable[[], dict[str, Any]]) -> bytes:
    try:
        return await in_slices(lambda: pack(to_plain(show(), or_repr=True, outer_levels=1)))
    except (TypeError, ValueError) as error:
        reason = Reason.raised("failed", "The arguments cannot be shown for approval", error)
        raise CancelCall(reason) from None


def _keep(shown: bytes, scope: Scope, records: CallRecords) -> None:
    if scope.call_id:  # a cast has none, because it is never made again
        with cancelling_if_refused():
            records.memory_for(scope.call_id).take(len(shown))
        records.update(scope.call_id, shown=shown)


async def _any_applies(rules: Sequence[ApprovalRule], shown: bytes) -> bool:
    try:
        for rule in rules:
            if not rule.when or await call_function(
                rule.when, [await in_slices(unpack, shown)], {}
            ):
                return True
    except Exception as error:
        what = "The check for whether this call needs approval failed"
        raise CancelCall(Reason.raised("failed", what, error)) from error
    return False


async def _decision_on(kind: Literal["approval", "question"], shown: bytes, scope: Scope) -> str:
    if not (decision := scope.host_call.decisions.get(scope.call_id)):
        arguments, tool = await in_slices(unpack, shown), scope.node.name
        request = ApprovalRequest(
            scope.turn_id, scope.agent_name, tool, arguments, kind, scope.agent_counter.root_id
        )
        on_approval = scope.run.runtime.on_approval if kind == "approval" else None
        if not on_approval and scope.in_a_cast:
            raise CancelCall(CANNOT_PAUSE)
        if scope.is_streamed:  # a listener gets its own copy of the arguments
            copy = replace(request, arguments=await in_slices(unpack, shown))
            scope.emit(ApprovalRequested(scope.node, copy))
        if not on_approval:
            raise Paused([request])
        await scope.run.checkpointer.save()  # so that after a crash it is known not to have run
        decision = await _ask_in_place(on_approval, request)
    if kind == "approval":
        scope.node.details["approved"] = decision.approved
    if not decision.approved:
        because = f": {decision.text}" if decision.text else "."
        raise CancelCall(Reason(DENIED, f"A person denied the call to {scope.node.name}{because}"))
    return decision.text
