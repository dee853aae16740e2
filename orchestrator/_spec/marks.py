"""The marks that can be put on an entry of an agent's `tools` or `agents`."""

import copy
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast, overload

from orchestrator._records.errors import ConfigError
from orchestrator._spec.contracts import ContractDescriptor
from orchestrator._spec.settings import did_you_mean
from sandbox import sequential as sequential
from sandbox.embedding import mark, marks_of

T = TypeVar("T")
_Condition: TypeAlias = Callable[[dict[str, Any]], object | Awaitable[object]]


@dataclass(frozen=True)
class ApprovalRule:
    when: _Condition | None
    only: frozenset[str] | None


@overload
def needs_approval(
    tool: T, /, *, when: _Condition | None = None, only: Sequence[str] | None = None
) -> T: ...
@overload
def needs_approval(*, when: _Condition | None = None) -> Callable[[T], T]: ...
def needs_approval(
    tool: Any = None, /, *, when: _Condition | None = None, only: Sequence[str] | None = None
) -> Any:
    """Mark a tool as one that a person must approve. A call to it pauses the whole tree.

        tools = [needs_approval(wire), needs_approval(drop, when=lambda a: a["table"] == "users")]

    It can be a decorator, also of a method or a contract.

    Args:
        tool: An entry of `tools`: a function, an object or an `MCPTools`. Or an entry of `agents`.
        when: Takes a call's checked arguments by name, and says whether that call needs approval.
            It can be sync or async. If it raises, the call fails and is not made.
        only: For an object, an `MCPTools` or a sub-agent, the functions or contracts that need it.

    Returns:
        The marked tool. Your own code can still call it, and needs no approval to do so.

    Raises:
        ConfigError: `when` is not a function.
    """
    if not (when is None or callable(when)):
        raise ConfigError(f"when must be a function of a call's arguments, not {when!r}")
    if tool is None:
        return lambda function: needs_approval(function, when=when, only=only)
    if isinstance(tool, ContractDescriptor):
        marked = copy.copy(tool)
        marked.contract = copy.copy(tool.contract)
        marked.contract.marks = marks_of(
            needs_approval(mark(tool.contract.method, **tool.contract.marks), when=when, only=only)
        )
        return marked
    names = None if only is None else frozenset([only] if isinstance(only, str) else only)
    return mark(tool, approval=(*marks_of(tool).get("approval", ()), ApprovalRule(when, names)))


def idempotent(tool: T) -> T:
    """Mark a tool as one that may run again, if a crash came in the middle of a call to it.

        tools = [idempotent(lookup), idempotent(charge)]

    Each attempt has the same `Context.call_id`, which can serve as an idempotency key.

    Args:
        tool: A function, a method, an object or an `MCPTools`.

    Returns:
        The marked tool.
    """
    return mark(tool, idempotent=True)


def rules_for(name: str, *marks: Mapping[str, Any]) -> list[ApprovalRule]:
    """List the rules, among these marks, that apply to the function or contract of this name."""
    rules = (cast(ApprovalRule, rule) for each in marks for rule in each.get("approval", ()))
    return [rule for rule in rules if rule.only is None or name in rule.only]


def check_only(owner: str, marks: Mapping[str, Any], members: Iterable[str]) -> None:
    """Refuse a misspelt name in `only`, which would let the real function run unapproved."""
    known = list(members)
    for rule in marks.get("approval", ()):
        for name in sorted((rule.only or set()).difference(known)):
            raise ConfigError(
                f"needs_approval({owner}) names '{name}', which it does not have."
                f"{did_you_mean(name, known)} It has: {', '.join(known) or 'none'}."
            )
