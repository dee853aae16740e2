"""Builds a pydantic validator for plain data, from the core schema of a type.

pydantic's own validator is changed in three ways. It accepts the form in which the type's values
leave the host, it makes the repairs of `repairs.py`, and it keeps to `schema_limits.py`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, to_json

from sandbox._host.values.core_schemas import LISTS, MAPS, RECORDS, Node, rewrite, validator_of
from sandbox._host.values.plain import Serializer, to_plain
from sandbox._host.values.repairs import Repairs, dataframe_class, from_plain, whole_characters
from sandbox._host.values.schema_limits import (
    around,
    before,
    hashed_values,
    limited,
    with_few_errors,
)
from sandbox._wire.dataframes.objects import is_dataframe, is_instance
from sandbox._wire.pacing import wait_for_thread

_MASK = "**********"
# A strict schema of these kinds wants an instance of the class, which plain data never is.
_SCALARS_AS_JSON = frozenset({
    *("date", "time", "datetime", "enum", "uuid", "decimal", "fraction", "complex", "bytes"),
    *("url", "multi-host-url"),
})  # fmt: skip
_NEVER_STRICT = LISTS | MAPS | {"named-tuple", "model", "dataclass", "timedelta", "lax-or-strict"}
_WANTED = {
    **dict.fromkeys((*MAPS, *RECORDS, "tagged-union"), dict),
    **dict.fromkeys((*LISTS, "named-tuple"), list),
}


class _Validation:
    """The state of one validation."""

    def __init__(self) -> None:
        self.repairs = Repairs()
        self.repairing = True
        self.repairs_withheld = 0


_validation: ContextVar[_Validation] = ContextVar("validation")


def plain_validator(
    kind: Serializer, for_large_values: bool, for_cut_text: bool
) -> Callable[[Any], Any]:
    """Make a function that returns a value as its type, or raises what pydantic does."""
    schema: Any = kind.adapter.core_schema
    labels = {node["ref"]: _label(node, {}) for node in schema.get("definitions", ())}

    def label_branches(node: Node, _: Node) -> Node:
        if node["type"] != "union":
            return node
        choices = [c if isinstance(c, tuple) else (c, _label(c, labels)) for c in node["choices"]]
        return node | {"choices": choices}

    def change(node: Node, config: Node) -> Any:
        bounded: Node = limited(_relaxed(node, config), config, for_large_values=for_large_values)
        if for_cut_text and node["type"] == "str":
            return before(whole_characters, bounded)
        return _accepting_plain_data(node, bounded, config)

    changed = rewrite(rewrite(schema, label_branches), change)
    traits = kind.traits
    validate = partial(
        validator_of(changed).validate_python,
        by_alias=traits.by_alias or not traits.names_collide,
        by_name=not (traits.by_alias and traits.names_collide),
    )
    return validate if changed == schema else partial(_with_new_state, validate)


def _with_new_state(validate: Callable[[Any], Any], value: Any) -> Any:
    validation, hashes = _validation.set(_Validation()), hashed_values.set({})
    try:
        return _as_is_or_repaired(value, validate)
    finally:
        _validation.reset(validation)
        hashed_values.reset(hashes)


def _label(node: Node, labels: dict[str, str]) -> str:
    """Name a union's branch for error messages. pydantic's own name would list our hooks."""
    if "cls" in node:
        return str(getattr(node["cls"], "__name__", node["type"]))
    if node["type"] == "definition-ref":
        return labels.get(node["schema_ref"], "value")
    return _label(node["schema"], labels) if "schema" in node else str(node["type"])


def _relaxed(node: Node, config: Node) -> Node:
    """Let a strict type take the containers that JSON has, and text as a map's key."""
    if node["type"] in MAPS and (keys := node.get("keys_schema", {})).get("type") != "str":
        node = node | ({"keys_schema": _lax_key(keys)} if keys else {})
    is_strict = node.get("strict", config.get("strict"))
    return node | {"strict": False} if is_strict and node["type"] in _NEVER_STRICT else node


def _lax_key(keys: Node) -> Node:
    return keys | {"strict": False} if keys["type"] in ("int", "float", "bool") else keys


def _accepting_plain_data(original: Node, node: Node, config: Node) -> Any:
    kind = original["type"]
    if kind in _SCALARS_AS_JSON and original.get("strict", config.get("strict")):
        as_json: Any = SchemaValidator(original, config)  # type: ignore[arg-type]
        return _inside_limits(node, partial(around, partial(_as_is_or_as_json, as_json)))
    if "secret" in getattr(original.get("serialization", {}).get("function"), "__name__", ""):
        return before(_not_a_mask, node)
    if kind == "json":
        return before(_parsed, original.get("schema", {"type": "any"}))
    if kind == "is-instance" and (name := dataframe_class(original["cls"])):
        return before(partial(_dataframe, name), node)
    if kind == "union":
        return around(_union, node)
    if computed := original.get("computed_fields"):
        names = {
            name for field in computed for name in (field["property_name"], field.get("alias"))
        }
        node = before(partial(_without, names - {None}), node)
    return before(partial(_container, _WANTED[kind]), node) if kind in _WANTED else node


def _inside_limits(node: Node, wrap: Callable[[Node], Node]) -> Node:
    """Wrap a scalar's node, below any hooks that limit its input."""
    if node["type"] != "function-before":
        return wrap(node)
    return node | {"schema": _inside_limits(node["schema"], wrap)}


def _as_is_or_as_json(scalar: SchemaValidator, value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        if not isinstance(value, str | int | float):
            raise
    return scalar.validate_json(to_json(value))


def _not_a_mask(value: Any) -> Any:
    if isinstance(value, str | bytes) and value in (_MASK, _MASK.encode()):
        raise ValueError(f"{_MASK} stands for a secret that was withheld, and is not one")
    return value


def _parsed(value: Any) -> Any:
    """A `Json` field takes JSON text, or the data that it became when it left the host."""
    is_text = isinstance(value, str | bytes)
    return _validation.get(_Validation()).repairs.parsed(value) if is_text else value


def _without(names: set[str], value: Any) -> Any:
    """Drop a record's computed fields, which it has when it leaves the host."""
    if not isinstance(value, dict) or value.keys().isdisjoint(names):
        return value
    value = value.copy()
    for name in names:
        value.pop(name, None)
    return value


def _container(wanted: type, value: Any) -> Any:
    # There is no validation when a function reads an `Iterable`, whose items are validated lazily.
    if isinstance(value, wanted) or not (validation := _validation.get(None)):
        return value
    if is_dataframe(value):
        # Left to itself, pydantic would take a DataFrame for the list of its columns' names.
        return _if_repairing(lambda: _as_records(value, wanted))
    repaired = validation.repairs.as_container(value, wanted)
    validation.repairs_withheld += repaired is not value and not validation.repairing
    return repaired if validation.repairing else value


def _dataframe(name: str, value: Any) -> Any:
    if isinstance(value, str):
        value = _container(list, value)
    if isinstance(value, list | dict):
        return _if_repairing(lambda: from_plain(name, value))
    if name == "numpy.ndarray" and is_instance(value, "pandas", "Series"):
        return _if_repairing(lambda: wait_for_thread(lambda: value.to_numpy(copy=True)))
    return value


def _as_records(value: Any, wanted: type) -> Any:
    is_series = is_instance(value, "pandas", "Series")
    data = to_plain(value.array if is_series and wanted is list else value)
    return dict(enumerate(data)) if is_series and wanted is dict and type(data) is list else data


def _if_repairing(convert: Callable[[], Any]) -> Any:
    """Convert to or from a DataFrame, unless a union may yet take the value as it is."""
    if (validation := _validation.get(None)) and not validation.repairing:
        validation.repairs_withheld += 1
        raise ValueError("it has to be converted")
    return convert()


def _union(value: Any, validate: Callable[[Any], Any]) -> Any:
    # A branch that fits as it is must win over one that fits after a repair.
    return _as_is_or_repaired(value, lambda value: with_few_errors(value, validate))


def _as_is_or_repaired(value: Any, validate: Callable[[Any], Any]) -> Any:
    validation = _validation.get(None)
    if not (validation and validation.repairing):
        return validate(value)
    validation.repairing, withheld = False, validation.repairs_withheld
    try:
        return validate(value)
    except ValidationError:
        if validation.repairs_withheld == withheld:
            raise
    finally:
        validation.repairing = True
    return validate(value)
