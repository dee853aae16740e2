"""Reaches the models inside a `FallbackModel`, so that each is metered and priced by itself."""

import functools
from collections.abc import Callable, Iterator

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel


def members_of(model: Model) -> Iterator[Model]:
    """Yield each model that may get a request for `model`. Without fallbacks, that is itself."""
    if isinstance(inner := unwrapped(model), FallbackModel):
        for each in inner.models:
            yield from members_of(each)
    else:
        yield model


def wrap_members(model: Model, wrap: Callable[[Model], Model]) -> Model:
    """Return a model that acts as `model` does, but with `wrap` applied to each of its members."""
    if isinstance(model, FallbackModel):
        return _view(model, "models", [wrap_members(each, wrap) for each in model.models])
    if isinstance(model, WrapperModel) and isinstance(unwrapped(model), FallbackModel):
        return _view(model, "wrapped", wrap_members(model.wrapped, wrap))
    return wrap(model)


def unwrapped(model: Model) -> Model:
    while isinstance(model, WrapperModel):
        model = model.wrapped
    return model


def _view(model: Model, attribute: str, value: object) -> Model:
    """Make an object that differs from `model` in one attribute, and shares all the others.

    The user's model must not be changed, since other runs use it. A copy would not do either,
    because whatever a user's wrapper counts or remembers would be lost with the copy.
    """
    view: Model = object.__new__(_with_slot(type(model), attribute))
    view.__dict__ = model.__dict__
    setattr(view, attribute, value)
    return view


@functools.cache
def _with_slot(kind: type, attribute: str) -> type:
    return type(kind.__name__, (kind,), {"__slots__": [attribute]})
