"""Reads a parameter that is described by pydantic's `Field`, as its default or in `Annotated`."""

import sys
import typing
from inspect import Parameter
from typing import TYPE_CHECKING, Annotated, Any

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo


class _FromFactory:
    """Stands for a default that is made anew for each call."""

    def __repr__(self) -> str:
        return "..."


def field_of(parameter: Parameter) -> "FieldInfo | None":
    # A program that has used `Field` has imported pydantic, so there is no need to import it here.
    if not (fields := sys.modules.get("pydantic.fields")):
        return None
    hint = Any if parameter.annotation is parameter.empty else parameter.annotation
    notes = typing.get_args(hint)[1:] if typing.get_origin(hint) is Annotated else ()
    if not any(isinstance(each, fields.FieldInfo) for each in (*notes, parameter.default)):
        return None
    field_class: type[FieldInfo] = fields.FieldInfo
    if parameter.default is parameter.empty:
        return field_class.from_annotation(hint)
    return field_class.from_annotated_attribute(hint, parameter.default)


def as_plain_parameter(parameter: Parameter, field: "FieldInfo") -> Parameter:
    """Write the parameter as it would be without `Field`: with its bare type and its default."""
    default = _FromFactory() if field.default_factory else field.default
    return parameter.replace(
        annotation=field.annotation, default=parameter.empty if field.is_required() else default
    )


def constrained_hint(field: "FieldInfo") -> Any:
    """Return the field's type with its constraints and description, but no default or alias."""
    from pydantic import Field

    kept = ("description", "discriminator", "examples", "json_schema_extra")
    notes = {name: value for name in kept if (value := getattr(field, name)) is not None}
    return Annotated[field.annotation, *field.metadata, Field(**notes)]
