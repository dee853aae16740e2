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
        expected_maps: The locations at which the value has an empty list where a map is expected.

    Attributes:
        problems: All the problems, including those that the message leaves out.
        expected_maps: The locations that were passed in. `Validator.validate` puts an empty map at
            each of them and checks the value again.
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

    Raises:
        pydantic.PydanticUserError: pydantic cannot build a schema for the hint.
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
        """Return the JSON Schema of the type.

        Args:
            mode: `"validation"` describes the data that the type accepts, and `"serialization"`
                describes the data that its values are written as.

        Raises:
            pydantic.PydanticUserError: The type cannot be described in JSON Schema.
        """
        return self._adapter.json_schema(mode=mode)

    def validate(self, value: Any, name: str = "") -> Any:
        """Check a value, and return it converted to the declared type.

        An empty list is accepted for an empty map, because Lua writes both as `{}`.

        Args:
            value: The plain data to check. Such empty lists inside it are replaced in place.
            name: What to call the value in an error, such as the name of its parameter.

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
        """Do what `validate` does, but without accepting an empty list for an empty map.

        Args:
            value: The plain data to check.

        Returns:
            The value, converted to the declared type.

        Raises:
            Mismatch: The value does not fit.
        """
        try:
            return self._adapter.validate_python(value)
        except Exception as error:
            raise _as_mismatch(error) from error


def _as_mismatch(error: Exception) -> Mismatch:
    from pydantic import ValidationError

    # pydantic wraps only some of the exceptions that a custom validator can raise.
    if not isinstance(error, ValidationError):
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
            # Skip a step that is not a key or an index: it is pydantic's name for a union's branch.
            if step in (inner if isinstance(inner, dict) else _indexes(inner)):
                holder, key = inner, step
        if holder[key] == []:
            holder[key], changed = {}, True
    return root[0], changed


def _indexes(value: object) -> range:
    return range(len(value) if isinstance(value, list) else 0)
