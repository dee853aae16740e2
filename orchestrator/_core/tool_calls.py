"""The one path to a tool: its approval, its admission, the hook, its turn, and the call itself."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import anyio

from orchestrator._core.approvals import DENIED, ask_question, packed, require_approval
from orchestrator._core.call_records import CallRecords
from orchestrator._core.hooked_calls import call_through_hook, plain_copy
from orchestrator._core.sandbox_names import ListedFunction, SandboxNames
from orchestrator._core.scope import Scope
from orchestrator._records.errors import CancelCall, OutcomeError, Paused
from orchestrator._spec.context import Context
from orchestrator._spec.marks import ALWAYS, ApprovalRule
from orchestrator._spec.tools import NEEDS_APPROVAL, Language, SchemaFunction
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


class Denied(PermissionError):
    """A person denied the call."""


class Interrupted(RuntimeError):
    """A crash came in the middle of the call, and it is not safe to make it again."""


class _Ready(NamedTuple):
    """A call whose arguments have been checked, and that waits for no person."""

    run: Callable[[Context], Awaitable[object]]
    show: Callable[[], dict[str, Any]]
    """Gives its arguments by name."""


async def call_tool(
    call: SnippetCall, names: SandboxNames, scope: Scope, records: CallRecords
) -> object:
    """Make the call that `scope` traces. It raises `CallFailed` or `Paused`."""
    tool, record = names.tools[call.name], records.get(scope.call_id)
    may_have_begun = call.again and (record.approved or record.shown is None)
    if may_have_begun and not tool.is_idempotent:
        raise CallFailed(
            Interrupted(
                f"the host stopped during this call to {call.name}. It may or may not have had "
                "effect, and was not run again"
            )
        )
    # A pydantic-ai tool may say only when it is called that it needs approval.
    for rules in (tool.approval_rules, ALWAYS):
        if (value := await _attempt(call, rules, names, scope, records)) is not NEEDS_APPROVAL:
            return value
    raise CallFailed(RuntimeError(f"{call.name} asked for approval again after it was approved"))


async def _attempt(
    call: SnippetCall,
    rules: Sequence[ApprovalRule],
    names: SandboxNames,
    scope: Scope,
    records: CallRecords,
) -> object:
    tool = names.tools[call.name]
    hook = None if tool.is_built_in else scope.run.runtime.around_tool_call
    function, language = tool.function, names.language
    try:
        if not isinstance(function, HostFunction):
            ready = await _schema_call(function, call, rules, scope, records)
        elif tool.pauses_for_an_answer:
            ready = await _answered_question(function, call, language, scope, records)
        else:
            ready = await _function_call(function, call, language, rules, scope, records)
        if call.name in scope.host_call.paid_tools:
            await scope.admit_spending()
        shown = b"" if hook is None else await packed(ready.show)
    except Paused:
        raise
    except CancelCall as cancel:
        reason = cancel.reason
        error = Denied(reason.message) if reason.error == DENIED else OutcomeError(reason)
        raise CallFailed(error) from None
    await scope.run.checkpointer.save()  # so that a crash cannot hide that it had begun
    if hook is None:
        return await _in_its_turn(tool, ready, scope)
    dataframes = names.spec.config.dataframes and language == "python"
    return await call_through_hook(
        hook,
        await in_slices(unpack, shown),
        partial(_in_its_turn, tool, ready, scope),
        scope,
        only_once=records.get(scope.call_id).approved,
        for_the_hook=partial(plain_copy, name=call.name, dataframes=dataframes),
    )


async def _in_its_turn(tool: ListedFunction, ready: _Ready, scope: Scope) -> object:
    if not tool.takes_turns:  # the usual case, which an exit stack would slow down
        return await _within_its_time(tool, ready, scope)
    async with AsyncExitStack() as turns:
        try:
            for holder in tool.takes_turns:
                await turns.enter_async_context(one_at_a_time(holder))
        except RuntimeError as error:  # it was called from inside itself
            raise CallFailed(error) from error
        return await _within_its_time(tool, ready, scope)


async def _within_its_time(tool: ListedFunction, ready: _Ready, scope: Scope) -> object:
    clock = anyio.move_on_after(tool.timeout) if tool.timeout else nullcontext()
    with clock, scope.user_context() as context:
        return await ready.run(context)
    raise CallFailed(
        TimeoutError(
            f"{tool.function.name} did not finish within {tool.timeout:g} s. It may or may not "
            "have had effect"
        )
    )


async def _answered_question(
    function: HostFunction,
    call: SnippetCall,
    language: Language,
    scope: Scope,
    records: CallRecords,
) -> _Ready:
    arguments = await function.bind_call(call.args, call.kwargs, language)
    answer = await ask_question(arguments, scope, records)

    async def give_answer(context: Context) -> str:
        return answer

    return _Ready(give_answer, lambda: arguments)


async def _schema_call(
    function: SchemaFunction,
    call: SnippetCall,
    rules: Sequence[ApprovalRule],
    scope: Scope,
    records: CallRecords,
) -> _Ready:
    """Wait for any approval, and return the call with exactly the arguments that were shown."""
    try:
        sent = await in_slices(function.bind, call.args, call.kwargs)
    except Exception as error:
        raise CallFailed(error) from None
    await require_approval(rules, lambda: sent, scope, records)
    approved = records.get(scope.call_id).approved
    return _Ready(partial(function.call, sent, approved=approved), lambda: sent)


async def _function_call(
    function: HostFunction,
    call: SnippetCall,
    language: Language,
    rules: Sequence[ApprovalRule],
    scope: Scope,
    records: CallRecords,
) -> _Ready:
    """Wait for any approval, and return the call with exactly the arguments that were shown."""
    bound = await function.bind_call(call.args, call.kwargs, language)
    earlier = records.get(scope.call_id).shown
    try:
        bound = function.signature.with_field_defaults(bound)
        if earlier and earlier != await packed(partial(_shown, function, bound)):
            bound = await in_slices(_as_first_shown, function, bound, earlier)
    except CancelCall:
        raise
    except (Exception, SystemExit) as error:
        raise CallFailed(error) from error
    show = partial(_shown, function, bound)
    await require_approval(rules, show, scope, records)
    return _Ready(partial(function.call_bound, bound, has_turn=True), show)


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
