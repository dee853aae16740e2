"""What a caller and a worker say to each other.

These wait in the store, perhaps for a worker of a later release, so a new field needs a default.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import msgspec

from orchestrator._core.checkpoints import StoredOptions
from orchestrator._records.errors import (
    BudgetExceeded,
    ConfigError,
    InvalidResult,
    OrchestratorError,
    OutcomeError,
)
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.reason import Reason
from orchestrator._records.trace import INTERRUPTED
from orchestrator._spec.agent_spec import Target
from orchestrator._store import calls
from orchestrator._store.transaction import Transaction
from orchestrator._temporal.tasks import Task
from sandbox.embedding import pack, to_plain, unpack

_WRAPPING = 4  # levels that a message adds to a value
_RAISED = {kind.__name__: kind for kind in (BudgetExceeded, InvalidResult, ConfigError)}


@dataclass(frozen=True)
class AgentReference:
    """Says which of a worker's agents is meant, and with which settings."""

    agent: str
    """The name of its class."""
    is_instance: bool
    contract: str | None
    base: dict[str, Any]
    keywords: dict[str, Any]

    @classmethod
    def of(cls, target: Target) -> Self:
        spec, placement = target.spec, target.callee.placement
        assert placement
        contract = target.contract.name if target.contract else None
        is_instance = not isinstance(spec.agent, type)
        return cls(spec.name, is_instance, contract, placement.base, placement.keywords)


@dataclass(frozen=True)
class SharedLedger:
    """A ledger above the agent. What has been spent against it is in the store."""

    budget: dict[str, Any]
    subject: str
    key: str


@dataclass(frozen=True)
class CallerInfo:
    """What a sub-agent inherits from the callers above it, which have already admitted it."""

    caller: int
    """Its process, as the store knows it."""
    run: str
    turn: str
    """The root's, whose agents are counted together."""
    depth: int
    max_depth: int | None
    max_tree_agents: int | None
    ledgers: list[SharedLedger]
    rate_limit: dict[str, Any] | None
    trace_id: str
    span: dict[str, str]
    """OpenTelemetry's headers."""


class Request(msgspec.Struct, frozen=True):
    """One call. A field's `name=` is its key in the stored format."""

    id: str
    """The id of the agent that is to answer."""
    reference: AgentReference = msgspec.field(name="who")
    task: Task
    context: dict[str, Any]
    last: bool = True
    """Whether the agent stops after this turn."""
    caller: CallerInfo | None = msgspec.field(default=None, name="line")
    """Set for a sub-agent."""
    options: StoredOptions | None = msgspec.field(default=None, name="terms")
    """Set for a root agent, which was submitted."""

    def posting(self, shown: str) -> calls.Posting:
        fields = {f.encode_name: getattr(self, f.name) for f in msgspec.structs.fields(self)}
        try:
            return calls.Posting(self.id, pack(to_plain(fields, outer_levels=_WRAPPING)), shown)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"the task or the settings for {self.reference.agent} cannot go to a worker: "
                f"{error}"
            ) from None

    @classmethod
    def decoded(cls, data: bytes) -> "Request":
        return msgspec.convert(unpack(data), cls)


def plain_context(context: Mapping[str, Any], agent: str) -> dict[str, Any]:
    """Refuse what a tool on a worker would not get back as it was."""
    for key, value in context.items():
        try:
            same = type(copy := to_plain(value)) is type(value) and copy == value
        except (TypeError, ValueError):
            same = False
        if not same:
            raise ConfigError(
                f"context[{key!r}] cannot go to the worker that runs {agent}, since it is not made "
                "of none, booleans, numbers, text, bytes, lists and maps alone. Pass such a form "
                "of it; delegate_to(..., context=...) can replace it for one sub-agent."
            )
    return dict(context)


@dataclass(frozen=True)
class Reply:
    value: Any = None
    reason: dict[str, Any] | None = None
    raised: str | None = None
    """The class of an error that ends the whole run. `value` is then its message."""
    leftovers: bool = False
    """Whether sub-agents that the turn started live on."""

    @classmethod
    def cancel(cls, reason: Reason, *, leftovers: bool = False) -> Self:
        return cls(reason=to_plain(reason.as_dict(), or_repr=True), leftovers=leftovers)

    @classmethod
    def lost(cls, why: str) -> Self:
        message = f"The agent's work was not finished ({why}). It may already have had effects."
        return cls.cancel(Reason(INTERRUPTED, message))

    @classmethod
    def error(cls, error: Exception) -> Self:
        kind = type(error).__name__
        if isinstance(error, OutcomeError):
            return cls(reason=cls.cancel(error.reason).reason, raised=kind)
        return cls(str(error) if kind in _RAISED else f"{kind}: {error}", raised=kind)

    def outcome(self) -> Ok | Cancel:
        reason = Reason(**self.reason) if self.reason else None
        if self.raised:
            kind: Any = _RAISED.get(self.raised, OrchestratorError)
            raise kind(reason or f"on a worker, {self.value}")
        return Cancel(reason) if reason else Ok(self.value)

    def to(self, call: str) -> Callable[[Transaction], calls.Closed | None]:
        """The write that answers a call with this."""
        try:
            data = pack(to_plain(self, outer_levels=1))
        except (TypeError, ValueError) as error:
            reason = Reason.raised("failed", "The result cannot be sent", error)
            return self.cancel(reason, leftovers=self.leftovers).to(call)
        code = self.reason["error"] if self.reason else self.raised and "failed"
        return partial(calls.answer, id=call, reply=data, error=code)

    @classmethod
    def decoded(cls, data: bytes) -> "Reply":
        return msgspec.convert(unpack(data), cls)
