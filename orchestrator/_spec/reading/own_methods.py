"""Finds and checks the methods that the library calls on an agent, such as `handle`."""

import inspect
import textwrap
import types
from collections.abc import Sequence
from typing import Any

from orchestrator._records.errors import ConfigError
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.contracts import BoundContract
from orchestrator._spec.declarations.tools import Tool
from sandbox.embedding import HostFunction, marks_of, sendable, without_marks

_ARGUMENTS = {
    "handle": ["task"],
    "guard": ["code"],
    "instructions": [],
    "check_result": ["result"],
}
_RENAME = (
    "The library uses an attribute of this name, so if yours is for something else, rename it."
)


def check_methods(agent: Any, tools: Sequence[Tool]) -> None:
    """Raise `ConfigError` for a method that could not be called. `agent` may be a class."""
    kind = agent if isinstance(agent, type) else type(agent)
    for name in _ARGUMENTS:
        # A property is evaluated only during a turn.
        is_property = inspect.isdatadescriptor(inspect.getattr_static(agent, name, None))
        if is_property or (member := getattr(agent, name, None)) is None:
            continue
        if marks_of(member):
            raise ConfigError(
                f"{kind.__name__}.{name} cannot be marked: list needs_approval({kind.__name__}) in "
                f"its caller's `agents`. {_RENAME}"
            )
        if problem := _other_use(name, member, tools) or _misfit(agent, name, member):
            raise ConfigError(f"{kind.__name__}.{name} {problem}. {_RENAME}")


def has_instructions(agent: Any) -> bool:
    """Say whether an agent has `instructions`, or its class may give them to an instance."""
    member = inspect.getattr_static(agent, "instructions", None)
    if isinstance(member, str):
        return bool(member.strip())
    may_come_later = (
        isinstance(agent, type) and inspect.getattr_static(agent, "__init__") is not object.__init__
    )
    return member is not None or may_come_later


def fixed_instructions(agent: Any) -> str:
    """Return an agent's `instructions` if they are plain text. No code of the agent is run."""
    text = inspect.getattr_static(agent, "instructions", None)
    return tidied(text) if isinstance(text, str) else ""


def tidied(text: str) -> str:
    return textwrap.dedent(sendable(text)).strip()


def _other_use(name: str, member: Any, tools: Sequence[Tool]) -> str | None:
    """Describe an `instructions` or a `check_result` that is plainly meant for something else."""
    if name not in ("instructions", "check_result"):
        return None
    if isinstance(member, BoundContract):
        return "cannot be a contract"
    functions = (each for tool in tools if not tool.is_namespace for each in tool.functions)
    if any(isinstance(f, HostFunction) and without_marks(f.function) == member for f in functions):
        return "cannot be a tool"
    return None


def _misfit(agent: Any, name: str, method: Any) -> str | None:
    if name == "instructions" and isinstance(method, str):
        return None
    if not callable(method):
        wanted = "text or a method" if name == "instructions" else "a method"
        return f"must be {wanted}, not {type(method).__name__}"
    needs_self = isinstance(agent, type) and inspect.isfunction(inspect.getattr_static(agent, name))
    try:
        bound = types.MethodType(method, agent) if needs_self else method
        parameters = HostFunction(name, bound, Context).signature.parameters
        inspect.Signature(parameters).bind(*_ARGUMENTS[name])
    except TypeError as error:
        return f"must take ({', '.join(['self', *_ARGUMENTS[name]])}): {error}"
    return None
