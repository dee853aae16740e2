"""Checks plain data against a type hint."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from sandbox._host.errors import SandboxError

_WANTED_A_MAP = {
    "dict_type",
    "mapping_type",
    "model_type",
    "dataclass_type",
    "model_attributes_type",
}
_PROBLEMS_SHOWN = 10


class Mismatch(SandboxError, ValueError):
    """A value does not fit its type.

    Args:
        problems: Each way in which it does not fit. The message shows the first ten.
        expected_maps: The locations at which it has an empty list, and a map would have fitted.
    """

    class Problem(NamedTuple):
        """One way in which a value does not fit."""

        location: Sequence[Any]
        """The keys and indexes that lead to the part that is wrong."""
        message: str
        """What is wrong with that part."""
        missing: bool = False
        """Whether the problem is that a required field is absent."""

        @property
        def path(self) -> str:
            """The location as text, such as `items.0.name`."""
            return ".".join(str(step) for step in self.location if step != "")

    def __init__(
        self, problems: list[Problem], expected_maps: Iterable[Sequence[Any]] = ()
    ) -> None:
        self.problems = problems
        self.expected_maps = expected_maps
        shown = problems[:_PROBLEMS_SHOWN]
        super().__init__("; ".join(f"{p.path}: {p.message}".removeprefix(": ") for p in shown))


class Validator:
    """Checks plain data against a type hint, with pydantic.

    To check against another kind of schema, subclass it and override `check` and `json_schema`.

    Args:
        hint: The type that values must fit.
        arbitrary_types: Whether the hint may name a class that pydantic does not know. No plain
            data fits such a class, but a parameter of that type can still have a default.
    """

    def __init__(self, hint: Any, *, arbitrary_types: bool = False) -> None:
        # A sandbox that has no typed function starts sooner if pydantic is not imported.
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter

        self._adapter: TypeAdapter[Any]
        config = ConfigDict(arbitrary_types_allowed=True) if arbitrary_types else None
        try:
            self._adapter = TypeAdapter(hint, config=config)
        except PydanticUserError as error:
            if error.code != "type-adapter-config-unused":
                raise
            self._adapter = TypeAdapter(hint)  # a model or dataclass brings its own configuration

    def json_schema(
        self, mode: Literal["validation", "serialization"] = "validation"
    ) -> dict[str, Any]:
        """Describe what the type accepts or, in the mode `"serialization"`, what it gives."""
        return self._adapter.json_schema(mode=mode)

    def validate(self, value: Any, name: str = "") -> Any:
        """Return `value` as its declared type.

        An empty list is accepted for an empty map, because Lua writes both as `{}`.

        Raises:
            Mismatch: The value does not fit. The path of each problem starts with `name`.
        """
        while True:
            try:
                return self.check(value)
            except Mismatch as mismatch:
                value, changed = _with_empty_maps(value, mismatch.expected_maps)
                if not changed:
                    named = [p._replace(location=(name, *p.location)) for p in mismatch.problems]
                    raise Mismatch(named) from mismatch.__cause__

    def check(self, value: Any) -> Any:
        """Return `value` as its declared type, or raise `Mismatch`, with no allowance for Lua."""
        try:
            return self._adapter.validate_python(value)
        except Exception as error:
            raise _as_mismatch(error) from error


def _as_mismatch(error: Exception) -> Mismatch:
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):  # pydantic passes on what else a validator raises
        return Mismatch([Mismatch.Problem((), f"{type(error).__name__}: {error}")])
    errors = error.errors(include_url=False, include_context=False)
    return Mismatch(
        [Mismatch.Problem(e["loc"], e["msg"], e["type"] == "missing") for e in errors],
        [e["loc"] for e in errors if e["type"] in _WANTED_A_MAP and e["input"] == []],
    )


def _with_empty_maps(value: Any, paths: Iterable[Sequence[Any]]) -> tuple[Any, bool]:
    """Turn the empty lists at these paths into maps, in place, and say whether there were any."""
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
