"""The base of the objects that hold settings."""

import difflib
import heapq
from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orchestrator._records.errors import ConfigError

Count: TypeAlias = Annotated[int, Field(ge=0, strict=True)]
Positive: TypeAlias = Annotated[int, Field(gt=0, strict=True)]
Amount: TypeAlias = Annotated[float, Field(ge=0, strict=True)]
Seconds: TypeAlias = Annotated[float, Field(gt=0, strict=True)]

_NAMES_COMPARED = 50


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Suggest the known name that is most like `name`, if one is close."""
    pairs = set(pairwise(name := name[:100]))
    # A close comparison is slow, and an MCP server may have thousands of tools. So the names are
    # first narrowed down by the pairs of letters that they share.
    nearest = heapq.nsmallest(
        _NAMES_COMPARED, known, key=lambda each: len(pairs ^ set(pairwise(each[:100])))
    )
    matches = difflib.get_close_matches(name, nearest, n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


class Settings(BaseModel):
    """A frozen model that raises `ConfigError`, and knows which of its fields were given."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    if not TYPE_CHECKING:  # a type checker should see each subclass's own fields as parameters

        def __init__(self, /, **values):
            try:
                super().__init__(**values)
            except ValidationError as error:
                raise ConfigError(type(self)._explain(error.errors()[0])) from None

    @classmethod
    def _explain(cls, problem: Any) -> str:
        title, name = cls.model_config.get("title", cls.__name__), str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            return (
                f"{title} has no setting '{name}'.{did_you_mean(name, known)} "
                f"Its settings are {', '.join(known)}."
            )
        message = problem["msg"].removeprefix("Value error, ")
        shown = "..." if name == "native_tools" else repr(problem["input"])  # it can hold a token
        return f"{title}({name}={shown}): {message}"

    def __repr_args__(self) -> Iterable[tuple[str, Any]]:
        return [(name, value) for name, value in self if name in self.model_fields_set]


def given_fields(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in settings.model_fields_set}
