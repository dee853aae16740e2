"""An MCP tool's schemas: its arguments are checked as far as they can be, and its result shown."""

import functools
from typing import Any

from orchestrator._spec.inputs import by_name
from orchestrator._spec.json_schemas import (
    all_properties,
    listed_in,
    properties_in,
    rewrite,
    with_definitions_apart,
)
from orchestrator._spec.schema import JsonSchema
from sandbox.embedding import Mismatch

# Servers write these in JavaScript's syntax, which means something else in Python or is refused.
# Without `patternProperties`, the keywords for the remaining properties would refuse too much.
_LEFT_TO_THE_SERVER = ("pattern", "patternProperties")
_REMAINING_PROPERTIES = ("additionalProperties", "unevaluatedProperties")


class ToolArguments:
    """Turns a snippet's arguments into an MCP tool's. The server has the last word on them."""

    def __init__(self, name: str, schema: dict[str, Any]) -> None:
        self._name = name
        self._schema = schema

    def bind(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Return the arguments by name, or raise `TypeError` if they certainly do not fit."""
        arguments = by_name(self._schema, args, kwargs)
        try:
            return self._checker.validate(arguments) if self._checker else arguments
        except Mismatch as error:
            takes = ", ".join(all_properties(self._schema)) or "nothing"
            raise TypeError(f"bad call to {self._name}: {error}. It takes {takes}.") from None
        except Exception:  # such as a reference to another document, which is never fetched
            return arguments

    @functools.cached_property
    def _checker(self) -> JsonSchema | None:
        try:
            return JsonSchema(rewrite(self._schema, _checkable))
        except (ValueError, TypeError, RecursionError):
            return None


def _checkable(schema: dict[str, Any]) -> dict[str, Any]:
    """Loosen one schema until it refuses nothing that the server might accept."""
    dropped = [*_LEFT_TO_THE_SERVER, "not", "if"]  # loosening inside these two would tighten
    if "patternProperties" in schema:
        dropped += _REMAINING_PROPERTIES
    kept = {key: value for key, value in schema.items() if key not in dropped}
    if "oneOf" in kept:  # without their patterns, several branches may fit
        kept["allOf"] = [*listed_in(kept, "allOf"), {"anyOf": kept.pop("oneOf")}]
    return kept


def unwrapped_result(schema: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the real result's schema, if an output schema is only the SDK's wrapper around it.

    A structured result must be an object, so the SDK wraps any other value as `{"result": value}`.
    The wrapper's schema has no title or, in older versions, a title such as `addOutput`.
    """
    if not schema or list(properties_in(schema)) != ["result"]:
        return None
    if not str(schema.get("title", "Output")).endswith("Output"):
        return None
    wrapper, definitions = with_definitions_apart(schema)
    result = wrapper["properties"]["result"]
    return (result if isinstance(result, dict) else {}) | {"$defs": definitions}
