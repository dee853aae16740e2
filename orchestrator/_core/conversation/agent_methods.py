"""Calls the methods that a user wrote on an agent, such as `handle`, `guard` and its contracts.

An exception in any of them ends the turn with the cancel `failed`.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from orchestrator._core.tree.scope import Scope
from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.contracts import Contract
from orchestrator._spec.reading.own_methods import tidied
from orchestrator._spec.validation.inputs import bind_method
from orchestrator._spec.validation.schema import INVALID_RESULT
from sandbox.embedding import HostFunction, sendable


async def call_contract(
    agent: object, contract: Contract, arguments: dict[str, Any], scope: Scope
) -> Any:
    """Turn a contract's checked arguments into the agent's task."""
    with _failing_the_turn(agent, contract.name), scope.user_context() as context:
        return await bind_method(contract.method, agent).invoke(arguments, context)


async def call_handle(agent: object, task: Any, scope: Scope) -> Any:
    return await _call(agent, "handle", scope, task)


def guard_of(agent: object) -> Callable[[str, Scope], Awaitable[str | None]] | None:
    return None if getattr(agent, "guard", None) is None else partial(_call_guard, agent)


async def _call_guard(agent: object, code: str, scope: Scope) -> str | None:
    """Return the agent's reason to deny a snippet, or `None` if it may run."""
    verdict = await _call(agent, "guard", scope, code)
    return None if verdict is None or verdict is True else str(verdict or "it was denied")


async def call_instructions(agent: object, scope: Scope) -> str:
    """Return what the agent adds to its docstring for this turn."""
    with _failing_the_turn(agent, "instructions"):  # it may be a property
        text = getattr(agent, "instructions", None)
    if not isinstance(text, str | None):
        text = await _call(agent, "instructions", scope)
    if not isinstance(text, str | None):
        problem = f"{type(agent).__name__}.instructions must give text, not {type(text).__name__}"
        raise CancelCall(Reason("failed", problem))
    return tidied(text) if text else ""


def result_check_of(
    agent: object, scope: Scope
) -> Callable[[Any], Awaitable[Reason | None]] | None:
    has_one = getattr(agent, "check_result", None) is not None
    return partial(_call_check_result, agent, scope=scope) if has_one else None


async def _call_check_result(agent: object, answer: Any, scope: Scope) -> Reason | None:
    """Return the agent's reason to reject its answer, or `None` if that may be given."""
    if (verdict := await _call(agent, "check_result", scope, answer)) is None or verdict is True:
        return None
    message = f"The result was rejected: {verdict or 'it did not pass its check'}"
    return Reason(INVALID_RESULT, sendable(message), content=answer)


async def _call(agent: object, name: str, scope: Scope, *arguments: Any) -> Any:
    with _failing_the_turn(agent, name), scope.user_context() as context:
        method = HostFunction(type(agent).__name__, getattr(agent, name), Context)
        return await method.invoke(method.bind(list(arguments), {}), context)


@contextmanager
def _failing_the_turn(agent: object, method: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        what = f"{type(agent).__name__}.{method} failed"
        raise CancelCall(Reason.raised("failed", what, error)) from error
