"""Contracts: the typed actions that an agent offers to its callers."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, overload

from pydantic import Field

from orchestrator._records.errors import ConfigError
from orchestrator._records.outcome import ResultT
from orchestrator._spec.declarations.budget import Budget
from orchestrator._spec.settings import Settings
from orchestrator._spec.validation.inputs import Inputs, SchemaInputs, SignatureInputs
from orchestrator._spec.validation.schema import Schema, schema_of
from sandbox.embedding import marks_of, without_marks

Narrowing: TypeAlias = bool | Sequence[str]
"""Which sub-agents and contracts may be called: all, none, or those that are named."""


class _ContractOptions(Settings, title="delegation"):
    returns: Any = None
    inputs: Any = Field(None, alias="schema")  # BaseModel has an attribute named `schema`
    description: str | None = None
    budget: Budget | None = None
    on_invalid: Literal["cancel", "raise"] = "cancel"
    delegations: Narrowing = True


class Contract:
    """A method that `@delegation` has decorated, with its options."""

    def __init__(self, method: Callable[..., Any], options: _ContractOptions) -> None:
        self.marks = marks_of(method)
        self.method = method = without_marks(method)
        self.name = method.__name__
        self.description = options.description or inspect.getdoc(method) or ""
        self.budget = options.budget
        self.on_invalid = options.on_invalid
        self.delegations = options.delegations
        self._options = options
        if not self.description.strip():
            raise ConfigError(
                f"{method.__qualname__} has no description, which is what a calling model goes by: "
                "give it a docstring, or pass description="
            )

    # These two are worked out on first use, because a type hint may name a class that is defined
    # further down in the user's module.
    @functools.cached_property
    def inputs(self) -> Inputs:
        if self._options.inputs is None:
            return SignatureInputs(self.method)
        where = f"schema= of {self.method.__qualname__}"
        return SchemaInputs(self.method, schema_of(self._options.inputs, where))

    @functools.cached_property
    def returns(self) -> Schema | None:
        if self._options.returns is None:
            return None
        return schema_of(self._options.returns, f"returns= of {self.method.__qualname__}")


class ContractDescriptor(Generic[ResultT]):
    """What `@delegation` leaves in the class, in place of the method."""

    def __init__(self, method: Callable[..., Any], options: _ContractOptions) -> None:
        self.contract = Contract(method, options)

    def __get__(self, instance: object, owner: type) -> "BoundContract[ResultT]":
        return BoundContract(owner if instance is None else instance, self.contract)


@dataclass(frozen=True)
class BoundContract(Generic[ResultT]):
    """A contract with its agent, such as `Summarizer.summarize`. It can be run as an agent can."""

    agent: Any
    contract: Contract

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the method itself. That only returns the task, and runs no agent."""
        receiver = () if isinstance(self.agent, type) else (self.agent,)
        return self.contract.method(*receiver, *args, **kwargs)


@overload
def delegation(method: Callable[..., Any], /) -> ContractDescriptor: ...
@overload
def delegation(
    *,
    returns: type[ResultT],
    schema: Any = None,
    description: str | None = None,
    budget: Budget | None = None,
    on_invalid: Literal["cancel", "raise"] = "cancel",
    delegations: Narrowing = True,
) -> Callable[[Callable[..., Any]], ContractDescriptor[ResultT]]: ...
@overload
def delegation(
    *,
    returns: Any = None,
    schema: Any = None,
    description: str | None = None,
    budget: Budget | None = None,
    on_invalid: Literal["cancel", "raise"] = "cancel",
    delegations: Narrowing = True,
) -> Callable[[Callable[..., Any]], ContractDescriptor]: ...
def delegation(method: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make an agent's method a contract: a typed call that other agents can make.

        @delegation(returns=Summary)
        def summarize(self, text: str) -> str:
            "Condense a document."
            return f"Summarize: {text}"

    The method, sync or async, turns its arguments into the agent's task.

    With `schema`, it can take a parameter for each property, or `**kwargs`, or one parameter that
    gets them all. `delegations` has names such as `Writer`, `draft` or `Writer.draft`.

    Args:
        method: The method, when the decorator is used without options.
        returns: The shape of the result, in place of the agent's own.
        schema: The shape of the arguments, in place of the method's type hints.
        description: What a calling model is told. The default is the method's docstring.
        budget: A limit on each caller's calls to this contract in one turn.
        on_invalid: `"raise"` ends the whole run with `InvalidResult` if the result stays invalid.
        delegations: The sub-agents and contracts that the agent may call during this one.

    Raises:
        ConfigError: An option is not valid, or there is neither a description nor a docstring.
    """
    checked = _ContractOptions(**options)
    decorate = functools.partial(ContractDescriptor, options=checked)
    return decorate(method) if method else decorate


def contracts_of(agent: type) -> dict[str, Contract]:
    members = {name: member for base in agent.__mro__[::-1] for name, member in vars(base).items()}
    return {name: m.contract for name, m in members.items() if isinstance(m, ContractDescriptor)}
