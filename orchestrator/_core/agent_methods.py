"""Calls the methods that a user wrote on an agent: `handle`, `guard` and its contracts.

An exception in any of them ends the turn with the cancel `failed`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator._core.scope import Scope
from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason
from orchestrator._spec.context import Context
from orchestrator._spec.contracts import Contract
from orchestrator._spec.inputs import bind_method
from sandbox.embedding import HostFunction


async def call_contract(
    agent: object, contract: Contract, arguments: dict[str, Any], scope: Scope
) -> Any:
    """Turn a contract's checked arguments into the agent's task."""
    with _calling(agent, contract.name, scope) as context:
        return await bind_method(contract.method, agent).invoke(arguments, context)


async def call_handle(agent: object, task: Any, scope: Scope) -> Any:
    return await _call(agent, "handle", task, scope)


async def call_guard(agent: object, code: str, scope: Scope) -> str | None:
    """Return the agent's reason to deny a snippet, or `None` if it may run."""
    verdict = await _call(agent, "guard", code, scope)
    return None if verdict is None or verdict is True else str(verdict or "it was denied")


async def _call(agent: object, name: str, argument: Any, scope: Scope) -> Any:
    with _calling(agent, name, scope) as context:
        method = HostFunction(type(agent).__name__, getattr(agent, name), Context)
        return await method.invoke(method.bind([argument], {}), context)


@contextmanager
def _calling(agent: object, method: str, scope: Scope) -> Iterator[Context]:
    try:
        with scope.user_context() as context:
            yield context
    except (Exception, SystemExit) as error:
        what = f"{type(agent).__name__}.{method} failed"
        raise CancelCall(Reason.raised("failed", what, error)) from error
