"""Reads from pydantic's schema of a type how its values have to cross into and out of a sandbox."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

# These keys of a schema hold the user's own data, which may look like a schema and is not one.
_NOT_SCHEMAS = ("default", "metadata", "expected", "members", "custom_error_context")
_JSON_SETTINGS = ("ser_json_bytes", "ser_json_timedelta", "ser_json_temporal")


@dataclass
class TypeTraits:
    """What is special about a type, or about any type inside it."""

    by_alias: bool = True
    """Whether fields go by their aliases. If any field is read under one name and written under
    another, all go by their own names, so that what comes out can be passed in again."""
    has_alias: bool = False
    names_collide: bool = False
    """Whether one field's alias is another's name. Only one of the two can then be accepted."""
    custom_json: bool = False
    """Whether the user has chosen a JSON form for it, which is then the form that crosses."""
    has_serializer: bool = False
    is_strict: bool = False
    has_secret: bool = False
    computed_fields: frozenset[str] = frozenset()


def traits_of(core_schema: Mapping[str, Any]) -> TypeTraits:
    traits = TypeTraits()
    for node in schema_nodes(core_schema):
        config = node.get("config", {})
        traits.is_strict |= bool(node.get("strict") or config.get("strict"))
        traits.custom_json |= any(setting in config for setting in _JSON_SETTINGS)
        if node["type"] == "computed-field":
            traits.computed_fields |= {node.get("alias", ""), node["property_name"]}
        _read_serializer(node.get("serialization", {}), traits)
        if node["type"] in ("model-fields", "typed-dict", "dataclass-args"):
            _read_aliases(node["fields"], traits)
    return traits


def schema_nodes(schema: Any) -> Iterator[Mapping[str, Any]]:
    """Yield a core schema, and every schema inside it."""
    if isinstance(schema, list | tuple):
        for item in schema:
            yield from schema_nodes(item)
    elif isinstance(schema, dict):
        is_node = isinstance(schema.get("type"), str)  # otherwise it maps names to schemas
        if is_node:
            yield schema
        for key, item in schema.items():
            if not (is_node and key in _NOT_SCHEMAS):
                yield from schema_nodes(item)


def _read_serializer(serializer: Mapping[str, Any], traits: TypeTraits) -> None:
    if not (function := serializer.get("function")):
        return
    if getattr(function, "__module__", "").startswith("pydantic."):
        traits.has_secret |= "secret" in getattr(function, "__name__", "")
    elif not isinstance(function, type):  # pydantic itself uses `str` and the like
        traits.has_serializer = True
        # A serializer that takes `info` can ask whether it is writing JSON.
        only_json = serializer.get("when_used", "").startswith("json")
        traits.custom_json |= only_json or bool(serializer.get("info_arg"))


def _read_aliases(fields: Any, traits: TypeTraits) -> None:
    by_name = fields if isinstance(fields, dict) else {each["name"]: each for each in fields}
    for name, field in by_name.items():
        read, written = field.get("validation_alias", name), field.get("serialization_alias", name)
        traits.by_alias &= read == written
        traits.has_alias |= not read == written == name
        # An alias is a name, a path such as ["a", 0], or a list of paths.
        paths = [[read]] if isinstance(read, str) else read if isinstance(read[0], list) else [read]
        traits.names_collide |= any(path[0] != name and path[0] in by_name for path in paths)
