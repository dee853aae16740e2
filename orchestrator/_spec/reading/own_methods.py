"""Finds and checks the methods that the library calls on an agent, such as `handle`.

`instructions` and `check_result` are ordinary names, which a class may use for something of its
own. A contract, a tool, data of another type and a helper with other parameters are left alone.
"""

import inspect
import textwrap
import types
from typing import Any, cast

from orchestrator._records.errors import ConfigError
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.contracts import ContractDescriptor, own_member
from sandbox.embedding import HostFunction, marks_of, sendable, without_marks

_ARGUMENTS = {
    "handle": ["task"],
    "guard": ["code"],
    "instructions": [],
    "check_result": ["result"],
}
_ORDINARY_NAMES = ("instructions", "check_result")


def check_methods(agent: Any) -> None:
    """Raise `ConfigError` for a method that could not be called. `agent` may be a class."""
    kind = agent if isinstance(agent, type) else type(agent)
    for name, arguments in _ARGUMENTS.items():
        if name in _ORDINARY_NAMES and not _is_for_the_library(agent, kind, name):
            continue
        if not (method := getattr(agent, name, None)):
            continue
        if marks_of(method):
            raise ConfigError(
                f"{kind.__name__}.{name} cannot be marked: list needs_approval({kind.__name__}) in "
                "its caller's `agents`"
            )
        if problem := _problem_with(agent, name, method):
            parameters = ", ".join(["self", *arguments])
            raise ConfigError(f"{kind.__name__}.{name} must take ({parameters}): {problem}")


def has_instructions(agent: Any) -> bool:
    """Say whether an agent has `instructions`, or its class may give them to an instance."""
    if not isinstance(agent, type):
        member = inspect.getattr_static(agent, "instructions", None)
        if inspect.isdatadescriptor(member):
            return True
    member = own_member(agent, "instructions")
    if isinstance(member, str):
        return bool(member.strip())
    may_come_later = isinstance(agent, type) and _is_mentioned_in(agent, "instructions")
    return may_come_later or callable(member) or isinstance(member, property)


def fixed_instructions(agent: Any) -> str:
    """Return an agent's `instructions` if they are plain text. No code of the agent is run."""
    text = inspect.getattr_static(agent, "instructions", None)
    return tidied(text) if isinstance(text, str) else ""


def tidied(text: str) -> str:
    return textwrap.dedent(sendable(text)).strip()


def is_to_be_called(instance: object, name: str, member: Any) -> bool:
    """Say whether an instance's `instructions` or `check_result` is a method for the library."""
    if not callable(member) or _problem_with(instance, name, member):
        return False
    tools = getattr(instance, "tools", None) or ()
    return not any(
        callable(each) and without_marks(each) == without_marks(member) for each in tools
    )


def _is_for_the_library(agent: Any, kind: type, name: str) -> bool:
    if inspect.isdatadescriptor(inspect.getattr_static(agent, name, None)):
        return False  # a property is evaluated only during a turn
    return callable(own_member(agent, name)) and not _is_mentioned_in(kind, name)


def _is_mentioned_in(kind: type, name: str) -> bool:
    """Say whether another method of the class uses an attribute of this name."""
    members = (each for base in kind.__mro__ for key, each in vars(base).items() if key != name)
    return any(name in _names_used_by(member) for member in members)


def _names_used_by(member: Any) -> set[str]:
    if isinstance(member, types.CodeType):  # a comprehension or a lambda has code of its own
        inner = (each for each in member.co_consts if isinstance(each, types.CodeType))
        return set(member.co_names).union(*map(_names_used_by, inner))
    if isinstance(member, ContractDescriptor):
        member = member.contract.method
    member = member.fget if isinstance(member, property) else without_marks(member)
    if not isinstance(member, types.FunctionType | classmethod | staticmethod):
        return set()
    code = getattr(inspect.unwrap(cast(Any, member)), "__code__", None)
    return _names_used_by(code) if code else set()


def _problem_with(agent: Any, name: str, method: Any) -> str | None:
    needs_self = isinstance(agent, type) and inspect.isfunction(inspect.getattr_static(agent, name))
    try:
        bound = types.MethodType(method, agent) if needs_self else method
        parameters = HostFunction(name, bound, Context).signature.parameters
        inspect.Signature(parameters).bind(*_ARGUMENTS[name])
    except TypeError as error:
        return str(error)
    return None
