"""Checking plain data against a type hint."""

from typing import Any, NamedTuple

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

_WANTED_A_MAP = {
    "dict_type",
    "mapping_type",
    "model_type",
    "dataclass_type",
    "model_attributes_type",
}
_PROBLEMS_SHOWN = 10


class Problem(NamedTuple):
    path: str
    message: str
    missing: bool = False


class Mismatch(ValueError):
    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems
        shown = problems[:_PROBLEMS_SHOWN]
        super().__init__("; ".join(f"{p.path}: {p.message}".removeprefix(": ") for p in shown))


def adapter_for(hint: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError as error:
        if error.code != "type-adapter-config-unused":
            raise
        return TypeAdapter(hint)  # a model or dataclass brings its own configuration


def validate(adapter: TypeAdapter[Any], value: Any, name: str = "") -> Any:
    """Give `value` as its declared type, or raise `Mismatch`.

    An empty list passes for an empty map, since Lua writes both as `{}`.
    """
    while True:
        try:
            return adapter.validate_python(value)
        except ValidationError as error:
            errors = error.errors(include_url=False, include_context=False)
        except Exception as error:  # pydantic passes on what else a validator raises
            raise Mismatch([Problem(name, f"{type(error).__name__}: {error}")]) from error
        empty = [e["loc"] for e in errors if e["type"] in _WANTED_A_MAP and e["input"] == []]
        value, changed = with_empty_maps(value, empty)
        if not changed:
            raise Mismatch(
                [Problem(dotted(name, *e["loc"]), e["msg"], e["type"] == "missing") for e in errors]
            )


def dotted(*steps: object) -> str:
    return ".".join(str(step) for step in steps if step != "")


def with_empty_maps(value: Any, paths: list[Any]) -> tuple[Any, bool]:
    """Turn the empty lists at these paths into maps, in place. Say whether there were any."""
    root, changed = [value], False
    for path in paths:
        holder, key = root, 0
        for step in path:
            inner = holder[key]
            # A step that leads nowhere is the name of a union's branch.
            if step in (inner if isinstance(inner, dict) else _indexes(inner)):
                holder, key = inner, step
        if holder[key] == []:
            holder[key], changed = {}, True
    return root[0], changed


def _indexes(value: object) -> range:
    return range(len(value) if isinstance(value, list) else 0)
