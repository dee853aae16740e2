"""Writes signatures and types briefly, in the language that the model will answer in."""

from collections.abc import Iterable
from inspect import Parameter
from itertools import islice
from typing import Any

from pydantic import PydanticUserError

from orchestrator._records.text import as_json
from orchestrator._spec.validation.json_schemas import (
    Json,
    alternatives,
    branches_in,
    flatten,
    forms_of,
    listed_in,
    properties_in,
    required_in,
)
from sandbox.embedding import Validator, pause, to_plain

_STARS: dict[object, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
_WORDS = {
    "lua": {"null": "nil", "array": "list", "object": "map", "any": "any"},
    "python": {
        **{"string": "str", "integer": "int", "number": "float", "boolean": "bool"},
        **{"null": "None", "array": "list", "object": "dict", "any": "Any"},
    },
}

_DATAFRAME_CLASSES = {
    "pandas.DataFrame": "pd.DataFrame",
    "pandas.Series": "pd.Series",
    "numpy.ndarray": "np.ndarray",
}
"""By the titles of their schemas. Without `dataframes`, they are written as their plain forms."""
_MEDIA = {
    **{"BinaryContent": "media", "UploadedFile": "media", "DocumentUrl": "document"},
    **{"Media": "media", "BinaryImage": "image", "ImageUrl": "image", "ImageContent": "image"},
    **{"AudioUrl": "audio", "AudioContent": "audio", "VideoUrl": "video"},
}
"""The word for each of pydantic-ai's, MCP's and our own types of media, by its schema's title."""
_MEDIA_FIELDS = ({"vendor_metadata", "kind"}, {"data", "mimeType", "annotations"})
_BOUNDS = {
    "minimum": ">= {}",
    "exclusiveMinimum": "> {}",
    "maximum": "<= {}",
    "exclusiveMaximum": "< {}",
    "multipleOf": "a multiple of {}",
    "minLength": "length >= {}",
    "maxLength": "length <= {}",
    "minItems": "length >= {}",
    "maxItems": "length <= {}",
    "minProperties": "length >= {}",
    "maxProperties": "length <= {}",
    "pattern": "matches {}",
}
# References can multiply, so that a small schema would take for ever to write out in full.
_MAX_PARTS = 2000
_FIELDS_PER_PART = 50  # merging fields is work, even if they are never written
_MAX_DEPTH = 30
_MAX_LENGTH = 100_000


class Notation:
    def __init__(self, language: str, dataframes: bool = False) -> None:
        self._classes = _DATAFRAME_CLASSES if dataframes and language == "python" else {}
        self._language = language
        self._words = _WORDS[language]
        self._root: Json = {}
        self._parts_left = 0
        self._room = 0

    def function(self, name: str, signature: Any) -> str:
        """Write the `signature` of a `HostFunction`."""
        parameters: list[str] = []
        for p in signature.parameters:
            stars = _STARS.get(p.kind, "")
            if p.kind is p.KEYWORD_ONLY and not any(s.startswith("*") for s in parameters):
                parameters.append("*")
            schema = _schema_of(signature.validators.get(p.name), "validation")
            kind = "" if p.annotation is p.empty else f": {self.shape(schema)}"
            default = "" if p.default is p.empty else f" = {self._literal(p.default)}"
            description = signature.descriptions.get(p.name)
            note = f" ({description})" if description else ""
            parameters.append(f"{stars}{p.name}{kind}{default}{note}")
        text = f"{name}({', '.join(parameters)})"
        if signature.returns is Parameter.empty:
            return text
        return f"{text} -> {self.shape(_schema_of(signature.result, 'serialization'))}"

    def call(self, name: str, inputs: Json) -> str:
        """Write a call whose arguments are the properties of `inputs`, once for each branch."""
        self._start(inputs)
        branches = forms_of(inputs) or [flatten(inputs, inputs)]
        forms = self._distinct(self._fields(branch, ("#",)) for branch in branches)
        opening, closing = "{}" if self._language == "lua" else "()"
        return " or ".join(f"{name}{opening}{fields}{closing}" for fields in forms)

    def shape(self, schema: Json) -> str:
        self._start(schema)
        return self._shape(schema, ("#",))

    def _start(self, root: Json) -> None:
        self._root, self._parts_left, self._room = root, _MAX_PARTS, _MAX_LENGTH

    def _as_many_as_fit(self, texts: Iterable[str]) -> list[str]:
        """Take texts until the room is used up. Writing one may itself take some of the room."""
        taken: list[str] = []
        room = self._room
        for text in texts:
            pause()
            if room < 0:
                return [*taken, "..."]
            taken.append(text)
            self._room = room = room - len(text)
        return taken

    def _distinct(self, texts: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(self._as_many_as_fit(texts)))

    def _shape(self, schema: Any, inside: tuple[str, ...]) -> str:
        """`inside` has an entry for each schema around this one: its reference, or else ""."""
        self._parts_left -= 1
        if not isinstance(schema, dict):
            return "nothing" if schema is False else self._words["any"]
        reference = str(schema.get("$ref", ""))
        if reference and reference in inside:
            return f"the enclosing {reference.rpartition('/')[2].strip('#') or 'value'}"
        if self._parts_left < 0 or self._room < 0 or len(inside) > _MAX_DEPTH:
            return "..."
        flat, inside = flatten(schema, self._root), (*inside, reference)
        self._parts_left -= len(properties_in(flat)) // _FIELDS_PER_PART
        if values := listed_in(flat, "enum") or ([flat["const"]] if "const" in flat else []):
            return self._or_null(" | ".join(self._as_many_as_fit(map(self._literal, values))), flat)
        if name := self._classes.get(str(flat.get("title"))) or _media_word(flat):
            return name
        if branches_in(flat):
            branches = islice(alternatives(flat, self._root), max(self._parts_left, 0) + 1)
            text = " | ".join(self._distinct(self._shape(each, inside) for each in branches))
        elif properties_in(flat):
            text = f"{{{self._fields(flat, inside)}}}"
        elif items := listed_in(flat, "prefixItems") or listed_in(flat, "items"):
            shapes = self._as_many_as_fit(self._shape(item, inside) for item in items)
            return self._or_null(f"[{', '.join(shapes)}]", flat)
        else:
            text = self._simple(flat, inside)
        text, notes = self._or_null(text, flat), _constraints(flat)
        return f"{text} ({', '.join(notes)})" if notes else text

    def _or_null(self, text: str, flat: Json) -> str:
        null = self._words["null"]
        allows_null = flat.get("nullable") is True or "null" in listed_in(flat, "type")
        return f"{text} | {null}" if allows_null and null not in text.split(" | ") else text

    def _simple(self, flat: Json, inside: tuple[str, ...]) -> str:
        implied = "array" if "items" in flat else "object" if _other_values(flat) else "any"
        kinds = [str(kind) for kind in listed_in(flat, "type") or [flat.get("type") or implied]]
        words = [self._words.get(kind, kind) for kind in kinds]
        inner = flat.get("items", _other_values(flat))
        if isinstance(inner, dict) and inner:
            keys = "" if "items" in flat else f"{self._words.get('string', 'string')}, "
            holder = next((i for i, kind in enumerate(kinds) if kind in ("array", "object")), 0)
            words[holder] += f"[{keys}{self._shape(inner, inside)}]"
        return " | ".join(words)

    def _fields(self, flat: Json, inside: tuple[str, ...]) -> str:
        required = required_in(flat)
        fields = self._as_many_as_fit(
            self._field(name, field, name in required, inside)
            for name, field in properties_in(flat).items()
        )
        if others := _other_values(flat):
            fields.append(f"...: {self._shape(others, inside)}")
        elif not fields and flat.get("additionalProperties") in (True, {}):
            fields.append("...")
        return ", ".join(fields)

    def _field(self, name: str, field: Any, is_required: bool, inside: tuple[str, ...]) -> str:
        # A referenced type's description is its class's docstring, which is not shown.
        own = field if isinstance(field, dict) else {}
        optional = not is_required and "default" not in own
        text = f"{name}{'?' if optional else ''}: {self._shape(field, inside)}"
        if "default" in own:
            text += f" = {self._literal(own['default'])}"
        return f"{text} ({own['description']})" if "description" in own else text

    def _literal(self, value: object) -> str:
        try:
            value = to_plain(value)
        except (TypeError, ValueError):
            return "..."  # its repr could hold an address, and the prompt must not vary
        if self._language == "python":
            return repr(value)
        return "nil" if value is None else as_json(value)


def _media_word(flat: Json) -> str | None:
    """A user's own type can have one of those titles, so its fields are checked too."""
    fields = properties_in(flat).keys()
    is_media = fields == {"data", "media_type"} or any(fields >= each for each in _MEDIA_FIELDS)
    return _MEDIA.get(str(flat.get("title"))) if is_media else None


def _other_values(flat: Json) -> Json:
    """Return the schema of the values that an object has under names of the caller's choice."""
    patterns = flat.get("patternProperties")
    found = list(patterns.values()) if isinstance(patterns, dict) else []
    found.append(flat.get("additionalProperties"))
    schemas = [each for each in found if isinstance(each, dict) and each]
    return {"anyOf": schemas} if schemas else {}


def _constraints(flat: Json) -> list[str]:
    bounds = {key: flat[key] for key in _BOUNDS if flat.get(key) is not None}
    for exclusive, plain in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        # In draft 4 and OpenAPI 3.0, these are flags on the plain bound.
        if isinstance(bounds.get(exclusive), bool) and bounds.pop(exclusive) and plain in bounds:
            bounds[exclusive] = bounds.pop(plain)
    notes = [flat["format"]] if isinstance(flat.get("format"), str) else []
    notes += [form.format(bounds[key]) for key, form in _BOUNDS.items() if key in bounds]
    return [*notes, "no duplicates"] if flat.get("uniqueItems") else notes


def _schema_of(validator: Validator | None, mode: Any) -> Json:
    try:
        return validator.json_schema(mode) if validator else {}
    except PydanticUserError:  # the type has no JSON form
        return {}
