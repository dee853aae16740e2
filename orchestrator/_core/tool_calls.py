"""The one path to a tool: its approval, its admission, its turn, and the call itself."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from orchestrator._core.approvals import DENIED, ask_question, packed, require_approval
from orchestrator._core.call_records import CallRecords
from orchestrator._core.sandbox_names import ListedFunction
from orchestrator._core.scope import Scope
from orchestrator._records.errors import CancelCall, OutcomeError, Paused
from orchestrator._spec.context import Context
from orchestrator._spec.tools import Language
from sandbox.embedding import (
    CallFailed,
    HostFunction,
    SnippetCall,
    in_slices,
    one_at_a_time,
    pack,
    to_plain,
    unpack,
)

_Ready = Callable[[Context], Awaitable[object]]


class Denied(PermissionError):
    """A person denied the call."""


class Interrupted(RuntimeError):
    """A crash came in the middle of the call, and it is not safe to make it again."""


async def call_tool(
    tool: ListedFunction, call: SnippetCall, language: Language, scope: Scope, records: CallRecords
) -> object:
    """Make the call that `scope` traces. It raises `CallFailed` or `Paused`."""
    record = records.get(scope.call_id)
    may_have_begun = call.again and (record.approved or record.shown is None)
    if may_have_begun and not tool.is_idempotent:
        raise CallFailed(
            Interrupted(
                f"the host stopped during this call to {call.name}. It may or may not have had "
                "effect, and was not run again"
            )
        )
    try:
        if tool.pauses_for_an_answer:
            assert isinstance(tool.function, HostFunction)
            arguments = await tool.function.bind_call(call.args, call.kwargs, language)
            return await ask_question(arguments, scope, records)
        ready: _Ready = partial(tool.function.call, call.args, call.kwargs, language)
        if tool.approval_rules or record.shown:
            ready = await _approved(tool, call, language, scope, records)
        if call.name in scope.host_call.paid_tools:
            await scope.admit_spending()
    except Paused:
        raise
    except CancelCall as cancel:
        reason = cancel.reason
        error = Denied(reason.message) if reason.error == DENIED else OutcomeError(reason)
        raise CallFailed(error) from None
    await scope.run.checkpointer.save()  # so that a crash cannot hide that it had begun
    with scope.user_context() as context:
        async with nullcontext() if tool.takes_turns is None else one_at_a_time(tool.takes_turns):
            return await ready(context)


async def _approved(
    tool: ListedFunction, call: SnippetCall, language: Language, scope: Scope, records: CallRecords
) -> _Ready:
    """Wait for approval, and return the call with exactly the arguments that were shown."""
    function = tool.function
    if not isinstance(function, HostFunction):
        try:
            sent = await in_slices(function.bind, call.args, call.kwargs)
        except TypeError as error:
            raise CallFailed(error) from None
        await require_approval(tool.approval_rules, lambda: sent, scope, records)
        return partial(function.call, [], sent, language)
    bound = await function.bind_call(call.args, call.kwargs, language)
    try:
        bound = function.signature.with_field_defaults(bound)
        earlier = records.get(scope.call_id).shown
        if earlier and earlier != await packed(partial(_shown, function, bound)):
            bound = await in_slices(_as_first_shown, function, bound, earlier)
    except CancelCall:
        raise
    except Exception as error:
        raise CallFailed(error) from error
    await require_approval(tool.approval_rules, partial(_shown, function, bound), scope, records)
    return partial(function.call_bound, bound)


def _shown(function: HostFunction, bound: dict[str, Any]) -> dict[str, Any]:
    shown, signature = {}, function.signature
    for parameter in signature.parameters:
        name, validator = parameter.name, signature.validators.get(parameter.name)
        if name in bound:
            is_single = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            shown[name] = (
                validator.serialize(bound[name]) if validator and is_single else bound[name]
            )
        elif parameter.default is not parameter.empty:
            with suppress(TypeError, ValueError):  # a default that is not data is the host's affair
                shown[name] = to_plain(parameter.default)
    return shown


def _as_first_shown(
    function: HostFunction, bound: dict[str, Any], earlier: bytes
) -> dict[str, Any]:
    """Put back the arguments that have come out differently, as those from a factory may."""
    signature, now = function.signature, _shown(function, bound)
    return bound | {
        name: signature.validated(name, value) if name in signature.validators else value
        for name, value in unpack(earlier).items()
        if name in now and pack(value) != pack(to_plain(now[name], or_repr=True))
    }
