"""The one place where a call waits for a person. It pauses the tree, or asks `on_approval`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from orchestrator._core.tree.call_records import CallRecords
from orchestrator._core.tree.scope import Scope
from orchestrator._display.states import DECIDED_BY, DECISION, DENIALS, PERSON_WAITS
from orchestrator._limits.tree_limits import cancelling_if_refused
from orchestrator._records.approvals import DENIED, ApprovalRequest, Decision
from orchestrator._records.errors import CancelCall, Paused
from orchestrator._records.events import ApprovalRequested
from orchestrator._records.reason import Reason
from orchestrator._records.trace import EXPOSED_BY
from orchestrator._spec.declarations.marks import ApprovalRule
from orchestrator._spec.validation.checked_arguments import differences
from sandbox.embedding import call_function, in_slices, pack, to_plain, unpack

CANNOT_PAUSE = Reason(
    DENIED,
    "This call needs a person, and nobody waits for a cast, so it cannot pause. Send the task with "
    "AgentTool.call instead.",
)


async def require_approval(
    rules: Sequence[ApprovalRule],
    show: Callable[[], dict[str, Any]],
    scope: Scope,
    records: CallRecords,
) -> bool:
    """Return once the call at `scope` may run, and say whether a person approved it.

    `show` gives the call's arguments by name. A call that has been shown to a person waits for the
    decision, whatever the rules have come to say since. If its arguments are no longer those that
    were shown, the person is asked again. `begin_call` must follow.

    Raises:
        Paused: It waits for a person.
        CancelCall: It was denied.
    """
    record = records.get(scope.call_id)
    if not ((rules := in_force(rules, scope)) or record.shown):
        return False
    shown = await packed(show)
    if record.shown is None:
        if not await any_applies(rules, shown, scope):
            return False
        _keep(shown, scope, records)
    elif await have_changed(record.shown, shown):
        decision = scope.host_call.decisions.get(request_id(scope, records))
        if not decision or decision.approved:
            _keep(shown, scope, records, approved=False, revision=record.revision + 1)
            scope.host_call.resumption.close()
    elif record.approved:
        return True
    await _decision_on("approval", shown, scope, records)
    return True


def in_force(rules: Sequence[ApprovalRule], scope: Scope) -> Sequence[ApprovalRule]:
    return rules and [rule for rule in rules if scope.exposure or not rule.after_untrusted]


async def begin_call(scope: Scope, records: CallRecords, *, approved: bool, **changes: Any) -> None:
    """Save that the call at `scope` begins, so that a crash cannot hide it. It uses up a request.

    `changes` are made to an approved call's record too.

    Raises:
        Paused: The decision has been withdrawn.
    """
    earlier, checkpointer = records.get(scope.call_id), scope.run.checkpointer

    def undo() -> None:
        for key in ("approved", DECISION, DECIDED_BY):
            scope.node.details.pop(key, None)
        records.update(scope.call_id, **vars(earlier))

    with scope.host_call.resumption.beginning(undo):
        if approved:
            scope.node.details["approved"] = True
            checkpointer.record_scope(scope)
            records.update(scope.call_id, approved=True, **changes)
        await checkpointer.save()
    scope.has_begun = True


async def ask_question(arguments: dict[str, Any], scope: Scope, records: CallRecords) -> str:
    """Return a person's answer to the question at `scope`, or raise as `require_approval` does."""
    shown = await packed(lambda: arguments)
    if records.get(scope.call_id).shown is None:
        _keep(shown, scope, records)
    return await _decision_on("question", shown, scope, records)


async def decided_in_place(cancel: CancelCall, caller: Scope) -> bool:
    """If an agent's call has paused on a worker, have `on_approval` decide on it."""
    pending = cancel.pending if isinstance(cancel, Paused) else []
    requests = [request for request in pending if request.kind == "approval"]
    on_approval = caller.run.on_approval
    if not requests or on_approval is None or caller.host_call.resumption.is_withdrawn:
        return False
    for request in requests:
        try:
            decision = await _ask_in_place(on_approval, request, caller)
        except Paused:
            raise
        except CancelCall as failure:
            decision = Decision(False, failure.reason.message, by="on_approval")
        caller.host_call.decisions[request.id] = decision
    return True


async def _ask_in_place(
    on_approval: Callable[..., Any], request: ApprovalRequest, scope: Scope
) -> Decision:
    """Only `True` approves, so that a function which forgets to return anything denies."""
    with scope.host_call.resumption.interruptible():
        try:
            verdict = await call_function(on_approval, [request], {})
        except Exception as error:
            raise CancelCall(Reason.raised("failed", "on_approval failed", error)) from error
    return Decision(verdict is True, verdict if isinstance(verdict, str) else "", by="on_approval")


async def packed(show: Callable[[], dict[str, Any]]) -> bytes:
    try:
        return await in_slices(lambda: pack(to_plain(show(), or_repr=True, outer_levels=1)))
    except (TypeError, ValueError) as error:
        reason = Reason.raised("failed", "The arguments cannot be shown for approval", error)
        raise CancelCall(reason) from None


async def have_changed(earlier: bytes, now: bytes) -> bool:
    if earlier == now:
        return False
    names = await in_slices(differences, earlier, now)  # their order does not count
    return bool(names)


def _keep(shown: bytes, scope: Scope, records: CallRecords, **changes: Any) -> None:
    if scope.call_id:  # a cast has none, because it is never made again
        with cancelling_if_refused():
            records.memory_for(scope.call_id).take(len(shown))
        records.update(scope.call_id, shown=shown, **changes)


async def any_applies(rules: Sequence[ApprovalRule], shown: bytes, scope: Scope) -> bool:
    try:
        for rule in rules:
            with scope.user_context() as context:
                if not rule.when or await rule.applies(await in_slices(unpack, shown), context):
                    return True
    except Exception as error:
        what = "The check for whether this call needs approval failed"
        raise CancelCall(Reason.raised("failed", what, error)) from error
    return False


def request_id(scope: Scope, records: CallRecords) -> str:
    """A request that is made again has a new id, so that no earlier approval can answer it."""
    revision = records.get(scope.call_id).revision
    return f"{scope.turn_id}~{revision}" if revision else scope.turn_id


def call_of_request(id: str) -> str:
    return id.partition("~")[0]


async def _decision_on(
    kind: Literal["approval", "question"], shown: bytes, scope: Scope, records: CallRecords
) -> str:
    id = request_id(scope, records)
    decision, seen = (
        scope.host_call.decisions.get(id),
        scope.host_call.approved_tools.get(scope.node.name),
    )
    # An approval for the whole turn does not cover a source that the person did not know of.
    if (
        not decision
        and seen is not None
        and kind == "approval"
        and {*scope.exposure.sources} <= {*seen}
    ):
        decision = Decision(True, by="turn")
    if not decision:
        arguments, tool = await in_slices(unpack, shown), scope.node.name
        root_id = scope.turn_counter.root_id
        if sources := list(scope.exposure.sources):
            scope.node.details[EXPOSED_BY] = sources[:]
        request = ApprovalRequest(id, scope.agent.name, tool, arguments, kind, root_id, sources)
        on_approval = scope.run.on_approval if kind == "approval" else None
        if on_approval is None and scope.in_a_cast:
            raise CancelCall(CANNOT_PAUSE)
        if scope.is_recorded:  # a listener gets its own copy of the arguments
            copy = replace(request, arguments=await in_slices(unpack, shown))
            scope.emit(ApprovalRequested(scope.node, copy))
        if on_approval is None:
            raise Paused([request])
        await scope.run.checkpointer.save()  # so that after a crash it is known not to have run
        asked = time.time()
        try:
            decision = await _ask_in_place(on_approval, request, scope)
        finally:
            scope.node.details.setdefault(PERSON_WAITS, []).append([asked, time.time()])
    consent = "approved" if kind == "approval" else "answered"
    scope.node.details[DECISION] = consent if decision.approved else "denied"
    scope.node.details[DECIDED_BY] = decision.by
    if not decision.approved:
        if kind == "approval":
            scope.node.details["approved"] = False
        because = f": {decision.text}" if decision.text else "."
        raise CancelCall(Reason(DENIED, f"{DENIALS[decision.by]} {scope.node.name}{because}"))
    return decision.text
