"""An agent's `tools`, under the names that snippets call them by."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestrator._definitions.agent import Agent
from orchestrator._definitions.context import Context
from orchestrator._definitions.errors import ConfigError
from sandbox._host.functions import HostFunction


@dataclass(frozen=True)
class Tool:
    """One entry of `tools`."""

    name: str
    functions: list[HostFunction]
    is_namespace: bool = False
    description: str = ""


def tool_from(entry: object) -> Tool:
    if isinstance(entry, Agent) or (isinstance(entry, type) and issubclass(entry, Agent)):
        raise ConfigError(f"{entry!r} is an agent: list it in `agents`, not in `tools`")
    if isinstance(entry, type):
        raise ConfigError(f"the tool {entry.__name__} is a class: list {entry.__name__}() instead")
    if callable(entry):
        name = getattr(original(entry), "__name__", type(entry).__name__)
        if name == "<lambda>":
            raise ConfigError("a lambda has no name to be called by: define the tool with `def`")
        return Tool(name, [_function(name, entry)])
    name = type(entry).__name__
    methods = [
        _function(f"{name}.{member}", getattr(entry, member))
        for member in dir(entry)
        if _is_own_method(entry, member)
    ]
    if not methods:
        raise ConfigError(
            f"the tool {entry!r} must be a function, or an object with public methods"
        )
    return Tool(name, methods, True, inspect.cleandoc(type(entry).__doc__ or ""))


def original(function: Callable[..., Any]) -> Callable[..., Any]:
    return original(function.func) if isinstance(function, partial) else function


def _is_own_method(entry: object, name: str) -> bool:
    """Public, and not inherited from Python or pydantic. Properties are not evaluated."""
    if name.startswith("_"):
        return False
    owner = next((base for base in type(entry).__mro__ if name in vars(base)), None)
    if owner is None or owner.__module__.partition(".")[0] in ("builtins", "pydantic"):
        return False
    member = vars(owner)[name]
    return isinstance(member, classmethod) or (callable(member) and not isinstance(member, type))


def _function(name: str, function: Callable[..., Any]) -> HostFunction:
    try:
        return HostFunction(name, function, Context)
    except TypeError as error:
        raise ConfigError(f"the tool {name}: {error}") from None
