"""Reads and rewrites pydantic's core schemas, from which it builds validators and serializers.

Every use of a name that is private to pydantic or pydantic-core is in this module.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Node: TypeAlias = dict[str, Any]
"""One schema, such as `{"type": "list", "items_schema": {"type": "int"}}`."""

LISTS = frozenset({"list", "deque", "tuple", "set", "frozenset"})
MAPS = frozenset({"dict", "frozendict", "ordered-dict", "counter"})
RECORDS = frozenset({"model-fields", "typed-dict", "dataclass-args"})

# These keys hold the user's own data or another kind of schema, which may look like a node.
_NOT_NODES = frozenset({
    *("default", "metadata", "expected", "members", "custom_error_context"),
    *("config", "function", "serialization", "computed_fields"),
})  # fmt: skip
_RUN_CODE = ("function", "post_init", "custom_init", "default_factory", "missing", "now_op")
_JSON_SETTINGS = ("ser_json_bytes", "ser_json_timedelta", "ser_json_temporal")


def rewrite(schema: Any, change: Callable[[Node, Node], Node], config: Node | None = None) -> Any:
    """Copy a schema from the inside out. `change` gets each node, and the config in force there."""
    if isinstance(schema, list | tuple):
        return type(schema)(rewrite(item, change, config) for item in schema)
    if not isinstance(schema, dict):
        return schema
    if not isinstance(schema.get("type"), str):  # it maps names to schemas
        return {key: rewrite(item, change, config) for key, item in schema.items()}
    config = schema.get("config", config) or {}
    copy = {
        key: item if key in _NOT_NODES else rewrite(item, change, config)
        for key, item in schema.items()
        if key != "ref"
    }
    # References must lead to the outermost of the nodes that `change` returns.
    return change(copy, config) | ({"ref": schema["ref"]} if "ref" in schema else {})


def with_items(collection: Node, change: Callable[[Node], Node]) -> Node:
    """Apply `change` to the schema of a list's items, or of a map's values."""
    key = "values_schema" if collection["type"] in MAPS else "items_schema"
    items = collection.get(key, {"type": "any"})
    return collection | {key: [*map(change, items)] if isinstance(items, list) else change(items)}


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
    runs_code: bool = False
    """Whether validating it calls a function or reads the clock, and so may vary."""
    has_union: bool = False


def traits_of(core_schema: Mapping[str, Any]) -> TypeTraits:
    traits = TypeTraits()

    def read(node: Node, config: Node) -> Node:
        traits.custom_json |= any(setting in config for setting in _JSON_SETTINGS)
        _read_serializer(node.get("serialization", {}), traits)
        if node["type"] in RECORDS:
            _read_aliases(node["fields"], traits)
        traits.has_union |= node["type"] in ("union", "tagged-union")
        traits.runs_code |= any(map(node.get, _RUN_CODE)) or callable(node.get("discriminator"))
        return node

    rewrite(core_schema, read)
    return traits


def _read_serializer(serializer: Mapping[str, Any], traits: TypeTraits) -> None:
    function = serializer.get("function")
    # pydantic itself uses its own functions, and classes such as `str`.
    is_pydantics = str(getattr(function, "__module__", "")).startswith("pydantic.")
    if function and not (is_pydantics or isinstance(function, type)):
        traits.has_serializer = True
        # A serializer that takes `info` can ask whether it is writing JSON.
        only_json = serializer.get("when_used", "").startswith("json")
        traits.custom_json |= only_json or bool(serializer.get("info_arg"))


def _read_aliases(given: dict[str, Node] | list[Node], traits: TypeTraits) -> None:
    fields = given if isinstance(given, dict) else {field["name"]: field for field in given}
    for name, field in fields.items():
        read, written = field.get("validation_alias", name), field.get("serialization_alias", name)
        traits.by_alias &= read == written
        traits.has_alias |= not read == written == name
        # An alias is a name, a path such as ["a", 0], or a list of paths.
        paths = [[read]] if isinstance(read, str) else read if isinstance(read[0], list) else [read]
        traits.names_collide |= any(path[0] != name and path[0] in fields for path in paths)


def has_fields(kind: type) -> bool:
    """Say whether a class is a pydantic model or a pydantic dataclass."""
    return hasattr(kind, "__pydantic_fields__")


def validator_of(schema: Node) -> Any:
    from pydantic_core import SchemaValidator

    # By default, pydantic would use a model's finished validator, and ignore a rewrite.
    return SchemaValidator(schema, _use_prebuilt=False)


def serializer_of(schema: Node) -> Any:
    from pydantic_core import SchemaSerializer

    return SchemaSerializer(schema, _use_prebuilt=False)
