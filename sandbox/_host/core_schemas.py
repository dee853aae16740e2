"""Walks and rewrites pydantic's core schemas, from which it builds validators and serializers."""

from collections.abc import Callable, Iterator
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


def nodes_in(schema: Any) -> Iterator[Node]:
    """Yield a schema, and every schema inside it."""
    if isinstance(schema, list | tuple):
        for item in schema:
            yield from nodes_in(item)
    elif isinstance(schema, dict):
        if is_node := _is_node(schema):
            yield schema
        for key, item in schema.items():
            if not (is_node and key in _NOT_NODES):
                yield from nodes_in(item)


def rewrite(schema: Any, change: Callable[[Node, Node], Node], config: Node | None = None) -> Any:
    """Copy a schema from the inside out. `change` gets each node, and the config in force there."""
    if isinstance(schema, list | tuple):
        return type(schema)(rewrite(item, change, config) for item in schema)
    if not isinstance(schema, dict):
        return schema
    if not _is_node(schema):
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


def fields_of(record: Node) -> dict[str, Node]:
    fields = record["fields"]
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def _is_node(schema: dict[Any, Any]) -> bool:
    return isinstance(schema.get("type"), str)  # any other dict maps names to schemas
