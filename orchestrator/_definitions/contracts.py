"""Contracts: the typed actions that an agent offers to its callers."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, overload

from pydantic import Field

from orchestrator._definitions.budget import Budget
from orchestrator._definitions.errors import ConfigError
from orchestrator._definitions.inputs import Inputs, SchemaInputs, SignatureInputs
from orchestrator._definitions.schema import Schema, schema_of
from orchestrator._definitions.settings import Settings

Narrowing: TypeAlias = bool | Sequence[str]


class _Terms(Settings, title="delegation"):
    returns: Any = None
    inputs: Any = Field(None, alias="schema")  # a model's own `schema` is taken
    description: str | None = None
    budget: Budget | None = None
    on_invalid: Literal["cancel", "raise"] = "cancel"
    delegations: Narrowing = True


class Contract:
    def __init__(self, method: Callable[..., Any], terms: _Terms) -> None:
        self.method = method
        self.name = method.__name__
        self.description = terms.description or inspect.getdoc(method) or ""
        self.budget = terms.budget
        self.on_invalid = terms.on_invalid
        self.delegations = terms.delegations
        self._terms = terms
        if not self.description.strip():
            raise ConfigError(
                f"{method.__qualname__} has no description, which is what a calling model goes by: "
                "give it a docstring, or pass description="
            )

    # Both are worked out late, when the types that they name have been defined.
    @functools.cached_property
    def inputs(self) -> Inputs:
        if self._terms.inputs is None:
            return SignatureInputs(self.method)
        where = f"schema= of {self.method.__qualname__}"
        return SchemaInputs(self.method, schema_of(self._terms.inputs, where))

    @functools.cached_property
    def returns(self) -> Schema | None:
        if self._terms.returns is None:
            return None
        return schema_of(self._terms.returns, f"returns= of {self.method.__qualname__}")


class Declared:
    """What `@delegation` leaves in the class."""

    def __init__(self, method: Callable[..., Any], terms: _Terms) -> None:
        self.contract = Contract(method, terms)

    def __get__(self, instance: object, owner: type) -> "BoundContract":
        return BoundContract(owner if instance is None else instance, self.contract)


@dataclass(frozen=True)
class BoundContract:
    """`Summarizer.summarize`: it stands wherever an agent does."""

    agent: Any
    contract: Contract

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the method itself, which only words the task."""
        receiver = () if isinstance(self.agent, type) else (self.agent,)
        return self.contract.method(*receiver, *args, **kwargs)


@overload
def delegation(method: Callable[..., Any], /) -> Declared: ...
@overload
def delegation(
    *,
    returns: Any = None,
    schema: Any = None,
    description: str | None = None,
    budget: Budget | None = None,
    on_invalid: Literal["cancel", "raise"] = "cancel",
    delegations: Narrowing = True,
) -> Callable[[Callable[..., Any]], Declared]: ...
def delegation(method: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make an agent's method a contract. The method turns its arguments into the agent's task.

    `returns` is the shape of the result, and `schema` that of the inputs, in place of the method's
    type hints. `budget` is the default for every call site. With `on_invalid="raise"`, a result
    that stays invalid ends the whole run. `delegations` narrows whom the agent may call meanwhile.
    """
    terms = _Terms(**options)
    return Declared(method, terms) if method else lambda method: Declared(method, terms)


def contracts_of(agent: type) -> dict[str, Contract]:
    members = {name: member for base in agent.__mro__[::-1] for name, member in vars(base).items()}
    return {name: m.contract for name, m in members.items() if isinstance(m, Declared)}
