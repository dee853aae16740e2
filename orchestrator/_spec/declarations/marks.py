"""The marks that can be put on an entry of an agent's `tools` or `agents`."""

import copy
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Never, TypeAlias, TypeVar, cast, overload

from orchestrator._records.errors import ConfigError
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.contracts import ContractDescriptor
from orchestrator._spec.settings import did_you_mean
from sandbox import sequential as sequential
from sandbox.embedding import HostFunction, call_function, mark, marks_of

T = TypeVar("T")
_Condition: TypeAlias = (
    Callable[[dict[str, Any]], object | Awaitable[object]]
    | Callable[[dict[str, Any], Context], object | Awaitable[object]]
)


@dataclass(frozen=True)
class ApprovalRule:
    when: _Condition | None
    only: frozenset[str] | None

    async def applies(self, arguments: dict[str, Any], context: Context) -> bool:
        """Ask `when` about a call. Whatever that raises is raised here."""
        assert self.when
        try:
            when = HostFunction("when", self.when, Context)
        except TypeError:  # its hints cannot be resolved, so none of them is `Context`
            return bool(await call_function(self.when, [arguments], {}))
        return bool(await when.invoke(when.signature.by_name([arguments], {}), context))


ALWAYS = (ApprovalRule(None, None),)
"""The rules under which every call needs approval."""


@dataclass(frozen=True)
class ToolOptions:
    """What `tool` was given."""

    name: str | None = None
    description: str | None = None
    timeout: float | None = None


_NO_OPTIONS = ToolOptions()


@overload
def tool(
    function: T,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float | None = None,
) -> T: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, timeout: float | None = None
) -> Callable[[T], T]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float | None = None,
    **unknown: Never,
) -> Any:
    """Give an entry of an agent's `tools` another name, another description or a time limit.

        tools = [tool(fetch_v2, name="fetch", timeout=5), tool(lambda: TODAY, name="today")]

    It can be a decorator, also of a method. It combines with `needs_approval`, `idempotent` and
    `sequential` in any order.

    On an entry with several functions, `timeout` holds for each that has none of its own. A
    `Sandbox` by itself refuses a function with this mark.

    Args:
        function: A function, a method, an object, an `MCPTools`, or a pydantic-ai tool or toolset.
        name: What snippets call it. For an entry with several functions, it names the namespace.
        description: What the model is told, in place of the docstring.
        timeout: The seconds that each call may run. It then raises `TimeoutError` in the snippet.
            Waiting for approval, or for a `sequential` tool's turn, does not count.

    Returns:
        The marked tool. Your own code can still call it, with no time limit.

    Raises:
        ConfigError: An option is unknown, or its value is not valid.
    """
    given = {"name": name, "description": description, "timeout": timeout}
    for option in unknown:
        raise ConfigError(f"tool has no option '{option}'.{did_you_mean(option, given)}")
    if not (name is None or (isinstance(name, str) and name.isidentifier())):
        raise ConfigError(f"a tool's name must be an identifier, such as 'get_order', not {name!r}")
    if not isinstance(description, str | None):
        raise ConfigError(f"a tool's description must be text, not {description!r}")
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and 0 < timeout < math.inf):
        raise ConfigError(f"a tool's timeout must be a positive number of seconds, not {timeout!r}")
    if function is None:
        return lambda decorated: tool(
            decorated, name=name, description=description, timeout=timeout
        )
    if isinstance(function, str):
        raise ConfigError(f"tool takes the function first: write tool(name={function!r})")
    if isinstance(function, ContractDescriptor):
        raise ConfigError(f"tool() is for tools, and {function.contract.name} is a contract")
    changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    return mark(function, options=replace(options_in(marks_of(function)), **changes))


def options_in(marks: Mapping[str, Any]) -> ToolOptions:
    return cast(ToolOptions, marks.get("options", _NO_OPTIONS))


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
            It can be sync or async, and a parameter annotated `Context` gets the run's context. If
            it raises, the call fails and is not made.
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
