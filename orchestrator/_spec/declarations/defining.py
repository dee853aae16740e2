"""Makes an agent's class from data, for `Agent.define`."""

import types
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.budget import Budget
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.reading.names import RESERVED
from orchestrator._spec.reading.tools import tool_from
from orchestrator._spec.schemas.schema import schema_of
from orchestrator._spec.settings import Settings, did_you_mean
from sandbox.embedding import check_name, sendable

_MAX_NAME_LENGTH = 100
_FIELDS = ("tools", "agents", "returns", "config", "budget")


def defined_class(
    base: type, module: str, name: object, instructions: object, fields: Mapping[str, Any]
) -> Any:
    """Return a subclass of `base`. A field that is `None` is inherited."""
    name = _checked_name(name)
    try:
        members = {"__module__": module, "__doc__": _docstring(instructions)} | {
            field: _checked(field, value)
            for field, value in fields.items()
            if value is not None or field not in _FIELDS
        }
    except ConfigError as error:
        raise ConfigError(f"cannot define {name}: {error}") from None
    return types.new_class(name, (base,), exec_body=lambda namespace: namespace.update(members))


def _checked_name(name: object) -> str:
    try:
        if not isinstance(name, str):
            raise ValueError(f"it is {type(name).__name__}, not text")
        if len(name) > _MAX_NAME_LENGTH:
            raise ValueError(f"it has over {_MAX_NAME_LENGTH} characters")
        check_name(name, "python")
        check_name(name, "lua")
        if name in RESERVED:
            raise ValueError(f"{name!r} is built in")
    except ValueError as error:
        raise ConfigError(
            f"cannot define an agent with this name: {error}. Snippets write the name, so use "
            "ASCII letters, digits and underscores, as in 'RefundDesk'."
        ) from None
    return name


def _docstring(instructions: object) -> str:
    if not isinstance(instructions, str):
        raise ConfigError(f"instructions must be text, not {type(instructions).__name__}")
    if not instructions.strip():
        raise ConfigError("its instructions are blank")
    # A docstring loses the indentation of all but its first line, which would flatten a list.
    return sendable(instructions if instructions[0].isspace() else f"\n{instructions}")


def _checked(field: str, value: Any) -> Any:
    match field:
        case "config":
            return _settings(field, value, Config)
        case "budget":
            return _settings(field, value, Budget)
        case "returns":
            if isinstance(value, str | bytes):  # text would be evaluated as a type hint
                raise ConfigError("returns cannot be text: parse a JSON Schema with json.loads")
            schema_of(value, "returns")
            return value
        case "tools" | "agents":
            return _entries(field, value)
    raise ConfigError(
        f"Agent.define has no option '{field}'.{did_you_mean(field, _FIELDS)} "
        f"Its options are {', '.join(_FIELDS)}."
    )


def _settings(field: str, value: Any, kind: type[Settings]) -> Settings:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return kind(**value)
    if not isinstance(value, kind):
        raise ConfigError(
            f"{field} must be a {kind.__name__}(...) or a mapping of its fields, not {value!r}"
        )
    return value


def _entries(field: str, value: Any) -> list[Any]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise ConfigError(f"{field} must be a list, not {value!r}")
    for entry in value:
        if entry is None or isinstance(entry, str | Mapping):
            raise ConfigError(
                f"{field} has {entry!r}: look it up, and list the {field[:-1]} itself"
            )
        if field == "tools":
            tool_from(entry)
    return list(value)
