"""Writes signatures and types briefly, in the language that the model will answer in."""

from inspect import Parameter
from typing import Any

from pydantic import PydanticUserError

from orchestrator._records.text import as_json
from sandbox.embedding import Validator, to_plain

_STARS: dict[object, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
_WORDS = {
    "lua": {"null": "nil", "array": "list", "object": "map", "any": "any"},
    "python": {
        **{"string": "str", "integer": "int", "number": "float", "boolean": "bool"},
        **{"null": "None", "array": "list", "object": "dict", "any": "Any"},
    },
}


class Notation:
    def __init__(self, language: str) -> None:
        self._language = language
        self._words = _WORDS[language]

    def function(self, name: str, signature: Any) -> str:
        """Write the `signature` of a `HostFunction`."""
        parameters: list[str] = []
        for p in signature.parameters:
            stars = _STARS.get(p.kind, "")
            if p.kind is p.KEYWORD_ONLY and not any(s.startswith("*") for s in parameters):
                parameters.append("*")
            kind = "" if p.annotation is p.empty else f": {self._hint(p.annotation, 'validation')}"
            default = "" if p.default is p.empty else f" = {self._literal(p.default)}"
            parameters.append(f"{stars}{p.name}{kind}{default}")
        text = f"{name}({', '.join(parameters)})"
        if signature.returns is Parameter.empty:
            return text
        return f"{text} -> {self._hint(signature.returns, 'serialization')}"

    def call(self, name: str, inputs: dict[str, Any]) -> str:
        fields = self._fields(inputs, inputs, ())
        return f"{name}{{{fields}}}" if self._language == "lua" else f"{name}({fields})"

    def shape(self, schema: dict[str, Any]) -> str:
        return self._shape(schema, schema, ())

    def _hint(self, hint: Any, mode: Any) -> str:
        try:
            return self.shape(Validator(hint, arbitrary_types=True).json_schema(mode))
        except PydanticUserError:
            return self._words["any"]

    def _shape(self, schema: Any, root: dict[str, Any], inside: tuple[str, ...]) -> str:
        if not isinstance(schema, dict):
            return self._words["any"]
        if reference := schema.get("$ref"):
            name = reference.rpartition("/")[2]
            if name in inside:
                return f"the enclosing {name}"
            return self._shape(root.get("$defs", {}).get(name), root, (*inside, name))
        if values := schema.get("enum", [schema["const"]] if "const" in schema else None):
            return " | ".join(map(self._literal, values))
        if options := schema.get("anyOf", schema.get("oneOf")):
            return " | ".join(self._shape(option, root, inside) for option in options)
        if "properties" in schema:
            return f"{{{self._fields(schema, root, inside)}}}"
        if "prefixItems" in schema:
            return f"[{', '.join(self._shape(s, root, inside) for s in schema['prefixItems'])}]"
        kinds = schema.get("type", "any")
        text = " | ".join(
            self._words.get(k, k) for k in ([kinds] if isinstance(kinds, str) else kinds)
        )
        if (
            isinstance(inner := schema.get("items", schema.get("additionalProperties")), dict)
            and inner
        ):
            keys = "" if "items" in schema else f"{self._words.get('string', 'string')}, "
            return f"{text}[{keys}{self._shape(inner, root, inside)}]"
        return f"{text} ({schema['format']})" if "format" in schema else text

    def _fields(self, schema: dict[str, Any], root: dict[str, Any], inside: tuple[str, ...]) -> str:
        fields = []
        for name, field in schema.get("properties", {}).items():
            notes = field if isinstance(field, dict) else {}
            optional = name not in schema.get("required", ()) and "default" not in notes
            text = f"{name}{'?' if optional else ''}: {self._shape(field, root, inside)}"
            if "default" in notes:
                text += f" = {self._literal(notes['default'])}"
            fields.append(f"{text} ({notes['description']})" if "description" in notes else text)
        return ", ".join(fields)

    def _literal(self, value: object) -> str:
        try:
            value = to_plain(value)
        except (TypeError, ValueError):
            return "..."  # its repr could hold an address, and the prompt must not vary
        if self._language == "python":
            return repr(value)
        return "nil" if value is None else as_json(value)
