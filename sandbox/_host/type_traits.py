"""Reads from pydantic's schema of a type how its values have to cross into and out of a sandbox."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sandbox._host.core_schemas import RECORDS, Node, fields_of, nodes_in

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


def traits_of(core_schema: Mapping[str, Any]) -> TypeTraits:
    traits = TypeTraits()
    for node in nodes_in(core_schema):
        traits.custom_json |= any(setting in node.get("config", ()) for setting in _JSON_SETTINGS)
        _read_serializer(node.get("serialization", {}), traits)
        if node["type"] in RECORDS:
            _read_aliases(fields_of(node), traits)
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


def _read_aliases(fields: dict[str, Node], traits: TypeTraits) -> None:
    for name, field in fields.items():
        read, written = field.get("validation_alias", name), field.get("serialization_alias", name)
        traits.by_alias &= read == written
        traits.has_alias |= not read == written == name
        # An alias is a name, a path such as ["a", 0], or a list of paths.
        paths = [[read]] if isinstance(read, str) else read if isinstance(read[0], list) else [read]
        traits.names_collide |= any(path[0] != name and path[0] in fields for path in paths)
