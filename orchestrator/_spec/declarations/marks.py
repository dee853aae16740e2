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
    after_untrusted: bool = False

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
    untrusted: bool | None = None
    max_calls: int | None = None


_NO_OPTIONS = ToolOptions()


@overload
def tool(
    function: T,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float | None = None,
    untrusted: bool | None = None,
    max_calls: int | None = None,
) -> T: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float | None = None,
    untrusted: bool | None = None,
    max_calls: int | None = None,
) -> Callable[[T], T]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float | None = None,
    untrusted: bool | None = None,
    max_calls: int | None = None,
    **unknown: Never,
) -> Any:
    """Give an entry of an agent's `tools` another name or description, limits, or a level of trust.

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
        untrusted: Whether strangers can write what it returns or raises, as with mail or the web.
            See `after_untrusted` in `needs_approval`. By default only an MCP server's tools are.
        max_calls: How often it may run in one turn of the root agent, over the whole tree. Entries
            of the same name share the count, and so do the functions of one entry.

    Returns:
        The marked tool. Your own code can still call it, with no limits.

    Raises:
        ConfigError: An option is unknown, or its value is not valid.
    """
    given: dict[str, Any] = {"name": name, "description": description, "timeout": timeout}
    given |= {"untrusted": untrusted, "max_calls": max_calls}
    for option in unknown:
        raise ConfigError(f"tool has no option '{option}'.{did_you_mean(option, given)}")
    if not (name is None or (isinstance(name, str) and name.isidentifier())):
        raise ConfigError(f"a tool's name must be an identifier, such as 'get_order', not {name!r}")
    if not isinstance(description, str | None):
        raise ConfigError(f"a tool's description must be text, not {description!r}")
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and 0 < timeout < math.inf):
        raise ConfigError(f"a tool's timeout must be a positive number of seconds, not {timeout!r}")
    if not isinstance(untrusted, bool | None):
        raise ConfigError(f"untrusted must be True or False, not {untrusted!r}")
    if max_calls is not None and not (type(max_calls) is int and max_calls >= 0):
        raise ConfigError(f"a tool's max_calls must be a whole number from 0 up, not {max_calls!r}")
    if function is None:
        return lambda decorated: tool(decorated, **given)
    if isinstance(function, str):
        raise ConfigError(f"tool takes the function first: write tool(name={function!r})")
    if isinstance(function, ContractDescriptor):
        raise ConfigError(f"tool() is for tools, and {function.contract.name} is a contract")
    changes = {key: value for key, value in given.items() if value is not None}
    return mark(function, options=replace(options_in(marks_of(function)), **changes))


def is_untrusted(*marks: Mapping[str, Any]) -> bool:
    """The first of these marks that says anything decides. An MCP server's tool has `from_mcp`."""
    said = (options_in(each).untrusted for each in marks)
    return next((each for each in said if each is not None), any("from_mcp" in m for m in marks))


def options_in(marks: Mapping[str, Any]) -> ToolOptions:
    return cast(ToolOptions, marks.get("options", _NO_OPTIONS))


@overload
def needs_approval(
    tool: T,
    /,
    *,
    when: _Condition | None = None,
    only: Sequence[str] | None = None,
    after_untrusted: bool = False,
) -> T: ...
@overload
def needs_approval(
    *, when: _Condition | None = None, after_untrusted: bool = False
) -> Callable[[T], T]: ...
def needs_approval(
    tool: Any = None,
    /,
    *,
    when: _Condition | None = None,
    only: Sequence[str] | None = None,
    after_untrusted: bool = False,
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
        after_untrusted: Whether calls run freely until untrusted data has reached the calling
            agent's conversation. With `when`, both must hold.

    Returns:
        The marked tool. Your own code can still call it, and needs no approval to do so.

    Raises:
        ConfigError: `when` is not a function, or `after_untrusted` is not a boolean.
    """
    if not (when is None or callable(when)):
        raise ConfigError(f"when must be a function of a call's arguments, not {when!r}")
    if not isinstance(after_untrusted, bool):
        raise ConfigError(f"after_untrusted must be True or False, not {after_untrusted!r}")
    options: dict[str, Any] = {"when": when, "only": only, "after_untrusted": after_untrusted}
    if tool is None:
        return lambda function: needs_approval(function, **options)
    if isinstance(tool, ContractDescriptor):
        marked = copy.copy(tool)
        marked.contract = copy.copy(tool.contract)
        marked.contract.marks = marks_of(
            needs_approval(mark(tool.contract.method, **tool.contract.marks), **options)
        )
        return marked
    names = None if only is None else frozenset([only] if isinstance(only, str) else only)
    rule = ApprovalRule(when, names, after_untrusted)
    return mark(tool, approval=(*marks_of(tool).get("approval", ()), rule))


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
