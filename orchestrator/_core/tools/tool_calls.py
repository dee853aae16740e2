"""The one path to a tool: its arguments, approval and admission, the hook, and the call itself."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Self, cast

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
from orchestrator._spec.validation.checked_arguments import CheckedArguments, of_function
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
        marked = MarkedCall(tool.max_calls, tool.is_untrusted, scope)
        marked.check()
        bind = partial(_bind, tool.function, call, self.language)
        if tool.pauses_for_an_answer:
            bound = _BoundCall(self, tool, marked, scope, records, await bind(), False)
            bound.answer = await ask_question(bound.arguments.values, scope, records)
        else:
            checked = await approved_arguments(tool.function, bind, rules, scope, records)
            bound = _BoundCall(self, tool, marked, scope, records, *checked)
        if bound.is_approved:
            bound.arguments, bound.corrections = await corrected(
                bound.arguments, CheckedArguments.amended, CheckedArguments.show, scope, records
            )
        if call.name in scope.host_call.paid_tools:
            await scope.admit_spending()
        make = bound.make if bound.hook is None else partial(bound.make_through, bound.hook)
        try:
            return await marked.run(make, scope, bound.without_secrets)
        except CallFailed as failure:
            message = scope.run.secrets.hide_in_text(str(failure.error))
            raise CallFailed(failure.error, message) from failure.__cause__


@dataclass(slots=True)
class _BoundCall:
    """A call that has its arguments, and any approval that it needs."""

    caller: ToolCaller
    tool: ListedFunction
    marked: MarkedCall
    scope: Scope
    records: CallRecords
    arguments: CheckedArguments
    is_approved: bool
    corrections: Mapping[str, bytes] | None = None
    answer: str | None = None
    """A person's answer to its question, which takes the place of the tool's result."""

    @property
    def hook(self) -> ToolHook | None:
        return None if self.tool.is_built_in else self.caller.hook

    async def make(self) -> object:
        """Run the tool once no other call holds its locks. Until then, the call has not begun."""
        if not self.tool.locked:  # the usual case, which an exit stack would slow down
            return await self._run()
        async with AsyncExitStack() as locks:
            with self.scope.host_call.resumption.interruptible():
                try:
                    for holder in self.tool.locked:
                        await locks.enter_async_context(one_at_a_time(holder))
                except RuntimeError as error:  # it was called from inside itself
                    raise CallFailed(error) from error
            return await self._run()

    async def make_through(self, hook: ToolHook) -> object:
        given = await in_slices(unpack, await packed(self.arguments.show))
        await self.marked.begin(self._save)  # a hook may make the call in its own way
        return await call_through_hook(
            hook,
            given,
            self.make,
            self.scope,
            only_once=self.is_approved,
            for_the_hook=self._plain_copy,
        )

    async def without_secrets(self, value: object) -> object:
        def hidden() -> object:
            try:
                plain = self._plain_copy(value)
            except (TypeError, ValueError) as error:
                raise CallFailed(error) from None
            return from_plain_copy(self.scope.run.secrets.hide_in(plain))

        return await in_slices(hidden)

    def _plain_copy(self, value: object) -> object:
        return plain_copy(value, self.scope.node.name, self.caller.dataframes)

    def _save(self) -> Awaitable[None]:
        changes = self.corrections or {}
        return begin_call(self.scope, self.records, approved=self.is_approved, **changes)

    async def _run(self) -> object:
        if self.hook is None:
            await self.marked.begin(self._save)
        if self.answer is not None:
            return self.answer
        function, values, timeout = self.tool.function, self.arguments.values, self.tool.timeout
        takes_context = not isinstance(function, HostFunction) or bool(function.signature.supplied)
        with (
            anyio.move_on_after(timeout) if timeout else nullcontext(),
            self.scope.user_context(with_deadline=takes_context) as context,
        ):
            if isinstance(function, HostFunction):
                return await function.call_bound(values, context, has_turn=True)
            return await function.call(values, context, self.is_approved)
        problem = f"{function.name} did not finish within {timeout:g} s"
        raise CallFailed(TimeoutError(f"{problem}. It may or may not have had effect"))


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
        elif not rules:
            return arguments, False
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
