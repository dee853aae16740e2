"""The one path to a tool: its arguments, approval and admission, the hook, and the call itself."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Self, TypeAlias, cast

import anyio

from orchestrator._core.tools.hooked_calls import call_through_hook, from_plain_copy, plain_copy
from orchestrator._core.tools.marked_calls import MarkedCall, call_limits
from orchestrator._core.tree.approvals import ask_question, begin_call, packed, require_approval
from orchestrator._core.tree.call_records import CallRecords
from orchestrator._core.tree.corrections import corrected
from orchestrator._core.tree.scope import Scope
from orchestrator._display.states import NOT_BEGUN
from orchestrator._records.approvals import DENIED
from orchestrator._records.errors import CancelCall, OutcomeError, Paused
from orchestrator._records.text import listed
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.marks import (
    ALWAYS,
    ApprovalRule,
    is_untrusted,
    options_in,
    rules_for,
)
from orchestrator._spec.declarations.tools import (
    NEEDS_APPROVAL,
    Function,
    Language,
    Tool,
    ToolHook,
    original,
)
from orchestrator._spec.schemas.checked_arguments import CheckedArguments, of_function
from sandbox.embedding import (
    CallFailed,
    HostFunction,
    SnippetCall,
    in_slices,
    one_at_a_time,
    unpack,
)


class Denied(PermissionError):
    """A person denied the call."""


class Interrupted(RuntimeError):
    """A crash came in the middle of the call, and it is not safe to make it again."""


_NAMES_FOR_A_TOOLSET = 5
"""A toolset that is in no namespace is known by its first functions."""
_Run: TypeAlias = Callable[[Context], Awaitable[object]]


@dataclass(frozen=True)
class ListedFunction:
    """A function, with what its marks and those of its entry in `tools` ask for."""

    function: Function
    approval_rules: Sequence[ApprovalRule] = ()
    is_idempotent: bool = True
    locked: Sequence[object] = ()
    """Those of its namespace and of itself that are `sequential`, in the order of locking."""
    asks_a_person: bool = False
    timeout: float | None = None
    is_untrusted: bool = False
    max_calls: Mapping[str, int] = field(default_factory=dict)
    """Its limits, by the names under which they are counted: its own, and its entry's."""
    is_built_in: bool = False

    @classmethod
    def of(cls, function: Function, tool: Tool) -> Self:
        locked = [tool.holder] if "sequential" in tool.marks else []
        if isinstance(function, HostFunction) and "sequential" in function.marks:
            locked.append(function.function)
        entry = tool.name or listed(sorted(tool.global_names)[:_NAMES_FOR_A_TOOLSET])
        return cls(
            function,
            rules_for(function.name.rpartition(".")[2], tool.marks, function.marks),
            "idempotent" in tool.marks or "idempotent" in function.marks,
            locked,
            tool.asks_a_person,
            options_in(function.marks).timeout or options_in(tool.marks).timeout,
            is_untrusted(function.marks, tool.marks),
            call_limits((entry, tool.marks), (function.name, function.marks)),
        )

    @property
    def pauses_for_an_answer(self) -> bool:
        if not self.asks_a_person:
            return False
        method = original(cast(HostFunction, self.function).function)
        return method.__name__ == "ask" and getattr(
            cast(MethodType, method).__self__, "pauses", False
        )


@dataclass(frozen=True)
class ToolCaller:
    """Makes the tool calls of one sandbox's snippets."""

    language: Language
    dataframes: bool
    hook: ToolHook | None

    async def call(
        self, tool: ListedFunction, call: SnippetCall, scope: Scope, records: CallRecords
    ) -> object:
        """Make the call that `scope` traces. It raises `CallFailed` or `Paused`."""
        record = records.get(scope.call_id)
        may_have_begun = call.again and (record.approved or record.shown is None)
        if may_have_begun and not tool.is_idempotent:
            raise CallFailed(
                Interrupted(
                    f"the host stopped during this call to {call.name}. It may or may not have "
                    "had effect, and was not run again"
                )
            )
        # A pydantic-ai tool may say only when it is called that it needs approval.
        for rules in (tool.approval_rules, ALWAYS):
            try:
                value = await self._attempt(tool, call, rules, scope, records)
            except anyio.get_cancelled_exc_class():
                if not scope.has_begun:
                    scope.node.details[NOT_BEGUN] = True
                raise
            except Paused:
                raise
            except CancelCall as cancel:  # the snippet can catch a denial, or a limit's refusal
                reason = cancel.reason
                error = Denied(reason.message) if reason.error == DENIED else OutcomeError(reason)
                raise CallFailed(error) from None
            if value is not NEEDS_APPROVAL:
                return value
        problem = f"{call.name} asked for approval again after it was approved"
        raise CallFailed(RuntimeError(problem))

    async def _attempt(
        self,
        tool: ListedFunction,
        call: SnippetCall,
        rules: Sequence[ApprovalRule],
        scope: Scope,
        records: CallRecords,
    ) -> object:
        """Bind the arguments, get approval, check the budgets, save, and call through the hook."""
        hook = None if tool.is_built_in else self.hook
        bind = partial(_bind, tool.function, call, self.language)
        marked, changes = MarkedCall(tool.max_calls, tool.is_untrusted, scope), dict[str, bytes]()
        marked.check()
        if tool.pauses_for_an_answer:
            arguments, approved = await bind(), False
            run: _Run = partial(_give, await ask_question(arguments.values, scope, records))
        else:
            arguments, approved = await approved_arguments(
                tool.function, bind, rules, scope, records
            )
            if approved:
                arguments, changes = await corrected(
                    arguments, CheckedArguments.amended, CheckedArguments.show, scope, records
                )
            run = partial(_invoke, tool.function, arguments, approved)
        if call.name in scope.host_call.paid_tools:
            await scope.admit_spending()
        shown = b"" if hook is None else await packed(arguments.show)
        save = partial(begin_call, scope, records, approved=approved, **changes)

        async def make_call() -> object:
            if hook is None:
                return await _when_free(tool, run, scope, partial(marked.begin, save))
            given = await in_slices(unpack, shown)
            await marked.begin(save)  # a hook may make the call in its own way, so it counts as one
            return await call_through_hook(
                hook,
                given,
                partial(_when_free, tool, run, scope),
                scope,
                only_once=approved,
                for_the_hook=partial(plain_copy, name=call.name, dataframes=self.dataframes),
            )

        try:
            hide = partial(in_slices, partial(self._without_secrets, scope))
            return await marked.run(make_call, scope, hide)
        except CallFailed as failure:
            message = scope.run.secrets.hide_in_text(str(failure.error))
            raise CallFailed(failure.error, message) from failure.__cause__

    def _without_secrets(self, scope: Scope, value: object) -> object:
        try:
            plain = plain_copy(value, scope.node.name, self.dataframes)
        except (TypeError, ValueError) as error:
            raise CallFailed(error) from None
        return from_plain_copy(scope.run.secrets.hide_in(plain))


async def approved_arguments(
    tool: object,
    check: Callable[[], Awaitable[CheckedArguments]],
    rules: Sequence[ApprovalRule],
    scope: Scope,
    records: CallRecords,
) -> tuple[CheckedArguments, bool]:
    """Return the arguments that a call to any kind of tool runs with, and whether it was approved.

    They are the ones that were shown. `check` validates them, which it need not do again for a
    call that has waited in this process. It raises as `require_approval` does.
    """
    id = scope.call_id
    if (kept := records.checked.get(id)) and kept[0] == tool:
        arguments = kept[1]
    else:
        arguments = await check()
        if shown := records.get(id).shown:
            arguments = await in_slices(arguments.as_shown, shown)
    try:
        return arguments, await require_approval(rules, arguments.show, scope, records)
    finally:
        if records.get(id).shown:
            records.checked[id] = tool, arguments


async def _bind(function: Function, call: SnippetCall, language: Language) -> CheckedArguments:
    try:
        if isinstance(function, HostFunction):
            return of_function(function, await function.bind_call(call.args, call.kwargs, language))
        return await in_slices(function.bind, call.args, call.kwargs)
    except CallFailed:
        raise
    except (Exception, SystemExit) as error:
        raise CallFailed(error) from error


async def _invoke(
    function: Function, arguments: CheckedArguments, approved: bool, context: Context
) -> object:
    if isinstance(function, HostFunction):
        return await function.call_bound(arguments.values, context, has_turn=True)
    return await function.call(arguments.values, context, approved)


async def _give(answer: str, context: Context) -> str:
    return answer


async def _when_free(
    tool: ListedFunction,
    run: _Run,
    scope: Scope,
    begin: Callable[[], Awaitable[None]] | None = None,
) -> object:
    """Run a tool once no other call holds its locks. Until then, its call has not begun."""
    if not tool.locked:  # the usual case, which an exit stack would slow down
        return await _within_its_time(tool, run, scope, begin)
    async with AsyncExitStack() as locks:
        with scope.host_call.resumption.interruptible():
            try:
                for holder in tool.locked:
                    await locks.enter_async_context(one_at_a_time(holder))
            except RuntimeError as error:  # it was called from inside itself
                raise CallFailed(error) from error
        return await _within_its_time(tool, run, scope, begin)


async def _within_its_time(
    tool: ListedFunction, run: _Run, scope: Scope, begin: Callable[[], Awaitable[None]] | None
) -> object:
    if begin:
        await begin()
    clock = anyio.move_on_after(tool.timeout) if tool.timeout else nullcontext()
    function = tool.function
    takes_context = not isinstance(function, HostFunction) or bool(function.signature.supplied)
    with clock, scope.user_context(with_deadline=takes_context) as context:
        return await run(context)
    raise CallFailed(
        TimeoutError(
            f"{function.name} did not finish within {tool.timeout:g} s. It may or may not "
            "have had effect"
        )
    )
