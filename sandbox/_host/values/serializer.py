"""Turns the values of one type into data, in the form that pydantic's schema gives for them."""

import functools
from typing import Any

from sandbox._host.values.core_schemas import TypeTraits, rewrite, serializer_of, traits_of


class Serializer:
    """Holds pydantic's view of a type. `Validator` describes the arguments."""

    def __init__(self, hint: Any, *, arbitrary_types: bool = False) -> None:
        # A sandbox that has no typed function starts sooner if pydantic is not imported.
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter

        self.adapter: TypeAdapter[Any]
        config = ConfigDict(arbitrary_types_allowed=True) if arbitrary_types else None
        try:
            self.adapter = TypeAdapter(hint, config=config)
        except PydanticUserError as error:
            if error.code != "type-adapter-config-unused":
                raise
            self.adapter = TypeAdapter(hint)  # a model or dataclass brings its own configuration

    @functools.cached_property
    def traits(self) -> TypeTraits:
        return traits_of(self.adapter.core_schema)

    def dump(self, value: Any, *, as_json: bool = False) -> Any:
        return self._in_slices.to_python(
            value,
            mode="json" if as_json or self.traits.custom_json else "python",
            by_alias=self.traits.by_alias,
            polymorphic_serialization=True,  # an instance of a subclass keeps its own fields
            warnings=False,
        )

    @functools.cached_property
    def _in_slices(self) -> Any:
        from sandbox._host.values.schema_limits import sliced_serializer

        return serializer_of(rewrite(self.adapter.core_schema, sliced_serializer))
