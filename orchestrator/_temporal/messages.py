"""The requests and replies that a caller and a worker exchange.

A message waits in the store, and a worker of a later release may read it. So a new field needs a
default.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from operator import getitem
from typing import Any, Self, TypeVar

import msgspec
from msgspec import Raw
from pydantic import ConfigDict, TypeAdapter

from orchestrator._core.tree.checkpoints import StoredOptions
from orchestrator._records.approvals import Decision
from orchestrator._records.errors import (
    BudgetExceeded,
    ConfigError,
    InvalidResult,
    OrchestratorError,
    OutcomeError,
)
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.reason import Reason
from orchestrator._records.text import is_media
from orchestrator._records.trace import INTERRUPTED
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.reading.agent_spec import Arguments, Target
from orchestrator._spec.reading.attachments import NO_ATTACHMENTS, AttachedTask, Attachments
from orchestrator._store import calls, logs
from orchestrator._store.transaction import Transaction
from sandbox.embedding import in_slices, pack, to_plain, unpack

T = TypeVar("T")

LEAVE_SANDBOXES = "leave sandboxes"
"""In place of a call's id, it has a worker stop an agent of a paused tree, and keep its guests."""
_WRAPPING = 4  # the levels of nesting that a message adds around a value
_RAISED = {kind.__name__: kind for kind in (BudgetExceeded, InvalidResult, ConfigError)}
# The deepest place for media is an item of a list, in a map that is a contract's one positional
# argument.
_DEEPEST_MEDIA = 3


@dataclass(frozen=True)
class StoredTask:
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    media: list[tuple[list[Any], dict[str, Any]]] = field(default_factory=list)
    """The media items that were taken out of `args`, each as its path there and its JSON."""

    @classmethod
    def of(cls, task: Any) -> Self:
        return cls(*task.written) if isinstance(task, Arguments) else cls([task])

    @classmethod
    def from_the_host(cls, task: Any) -> Self:
        """Convert a task that the host program gave. Only such a task can contain media."""
        media: list[tuple[list[Any], dict[str, Any]]] = []

        def stripped(value: Any, path: list[Any]) -> Any:
            if is_media(value):
                media.append((path, _media().dump_python(value, mode="json")))
                return None
            if len(path) < _DEEPEST_MEDIA and type(value) is dict:
                return {key: stripped(item, [*path, key]) for key, item in value.items()}
            if len(path) < _DEEPEST_MEDIA and type(value) is list:
                return [stripped(item, [*path, index]) for index, item in enumerate(value)]
            return value

        return cls(stripped(cls.of(task).args, []), {}, media)

    def for_(self, target: Target) -> Any:
        for (*path, last), data in self.media:
            holder = reduce(getitem, path, self.args)
            holder[last] = _media().validate_python(data)
        return target.bind(self.args, self.kwargs) if target.contract else self.args[0]


@cache
def _media() -> TypeAdapter[Any]:
    from pydantic_ai.messages import MultiModalContent  # imported late: it loads slowly

    as_base64 = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    return TypeAdapter(MultiModalContent, config=as_base64)


@dataclass(frozen=True)
class AgentReference:
    """Says which of a worker's agents is meant, and with which settings."""

    agent: str
    """The name of the agent's class."""
    is_instance: bool
    contract: str | None
    base: dict[str, Any]
    keywords: dict[str, Any]
    dataframes: bool = False
    """Whether the task and the answer hold DataFrames as themselves, and not as records."""

    @classmethod
    def of(cls, target: Target) -> Self:
        spec, placement = target.spec, target.callee.placement
        assert placement
        contract = target.contract.name if target.contract else None
        is_instance = not isinstance(spec.agent, type)
        return cls(
            spec.name,
            is_instance,
            contract,
            placement.base,
            placement.keywords,
            placement.dataframes,
        )


@dataclass(frozen=True)
class SharedLedger:
    """A ledger of one of the agent's callers. What has been spent against it is in the store."""

    budget: dict[str, Any]
    subject: str
    key: str


@dataclass(frozen=True)
class CallerInfo:
    """What a sub-agent inherits from the callers above it, which have already admitted it."""

    caller: int
    """The number that identifies the caller's process in the store."""
    run: str
    turn: str
    """The id of the root agent's turn. All the agents started in that turn are counted together."""
    depth: int
    max_depth: int | None
    max_tree_agents: int | None
    ledgers: list[SharedLedger]
    rate_limit: dict[str, Any] | None
    trace_id: str
    span: dict[str, str]
    """The OpenTelemetry headers that identify the caller's span."""
    max_tree_memory: int | None = Config.model_fields["max_tree_memory"].default
    """The room that the caller had left. The worker holds the agent's own memory to that."""
    in_a_cast: bool = False
    decisions: dict[str, Decision] = field(default_factory=dict)
    listens: bool = False
    """Whether the caller wants events while the call runs."""
    wants_deltas: bool = False
    resuming: str = ""
    """The id of a request among `decisions` that stays pending until its call has begun."""
    approved_tools: dict[str, list[str]] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)


class CallRequest(msgspec.Struct, frozen=True):
    """One call. A field's `name=` is its key in the stored format."""

    id: str
    """The id of the agent that is to answer."""
    reference: AgentReference = msgspec.field(name="who")
    task: StoredTask
    context: dict[str, Any]
    last: bool = True
    """Whether the agent stops after this turn."""
    caller: CallerInfo | None = msgspec.field(default=None, name="line")
    """This is set only if the agent is a sub-agent."""
    options: StoredOptions | None = msgspec.field(default=None, name="terms")
    """This is set only if the agent is the root of a submitted run."""
    attachments: Attachments = NO_ATTACHMENTS
    lasting: Attachments = NO_ATTACHMENTS
    """What a long-lived agent was started with. It is sent until a worker has answered."""
    turn: str = ""
    """The id of the turn that is to answer. After a pause or a crash, a new call has it too."""
    is_resumed: bool = msgspec.field(default=False, name="goes_on")
    """Whether that turn has been admitted before."""
    needs_hook: bool = False
    """Whether the caller has an `around_tool_call`, which a worker with none would go around."""
    needs_secrets: bool = False
    """Whether the caller has `secrets`. They are never sent, so a worker must have its own."""

    async def posting(self, shown: str) -> calls.Posting:
        """Encode the request for the store. `shown` is the preview of its task."""
        fields = {f.encode_name: getattr(self, f.name) for f in msgspec.structs.fields(self)}
        try:
            self.attachments.check_portable()
            data = await _encoded(fields, self.reference.dataframes, "attachments", "lasting")
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"the task or the settings for {self.reference.agent} cannot go to a worker: "
                f"{error}"
            ) from None
        return calls.Posting(self.id, data, shown)

    async def task_for(self, target: Target) -> AttachedTask:
        """Rebuild the task for the agent that is to run it. A contract checks it again."""
        try:
            task = await in_slices(self.task.for_, target)
        except TypeError as error:
            raise ConfigError(f"the contract differs from the caller's: {error}") from None
        return AttachedTask(task, self.attachments, self.lasting)


async def _encoded(fields: dict[str, Any], dataframes: bool, *unlimited: str) -> bytes:
    """Encode a message. The `unlimited` fields hold bytes, and have had limits of their own."""

    def packed(value: object) -> Raw:
        return Raw(pack(to_plain(value, outer_levels=_WRAPPING, dataframes=dataframes)))

    def encode() -> bytes:
        parts = {name: each if name in unlimited else packed(each) for name, each in fields.items()}
        return msgspec.msgpack.encode(parts)

    return await in_slices(encode)


async def decoded(data: bytes, kind: type[T]) -> T:
    """Read a `Request` or a `Reply`."""
    return await in_slices(lambda: msgspec.convert(unpack(data), kind))


def plain_context(context: Mapping[str, Any], agent: str) -> dict[str, Any]:
    """Copy a context. Raise `ConfigError` if a value would not reach a worker unchanged."""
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
    """The class name of an error that ends the whole run. `value` or `reason` has its message."""
    leftovers: bool = False
    """Whether sub-agents that the turn started are still alive on the worker."""
    files: dict[str, bytes] = field(default_factory=dict)
    pending: bytes = b""
    """The encoded requests, if the turn has paused."""
    turn: str = ""
    """The id of the turn that gave this reply. It is empty if that turn was cut short."""
    removed: list[str] = field(default_factory=list)
    exposed_by: Sequence[str] = ()
    """The untrusted sources that this reply exposes its caller to."""

    @classmethod
    def cancel(cls, reason: Reason, *, leftovers: bool = False) -> Self:
        fields = to_plain(replace(reason, pending=None).as_dict(), or_repr=True)
        pending = logs.encoded(reason.pending) if reason.pending else b""
        return cls(reason=fields, leftovers=leftovers, pending=pending)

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
        pending = logs.decoded(self.pending) if self.pending else None
        reason = Reason(**self.reason, pending=pending) if self.reason else None
        if self.raised:
            kind: Any = _RAISED.get(self.raised, OrchestratorError)
            raise kind(reason or f"on a worker, {self.value}")
        outcome = Cancel(reason) if reason else Ok(self.value)
        return replace(outcome, files=self.files, removed=self.removed)

    async def to(
        self, call: str, dataframes: bool = False
    ) -> Callable[[Transaction], calls.Closed | None]:
        """Return the write that stores this reply as the answer to a call."""
        try:
            data = await _encoded(vars(self), dataframes, "files", "removed", "pending")
        except (TypeError, ValueError) as error:
            reason = Reason.raised("failed", "The result cannot be sent", error)
            return await replace(self, value=None, reason=self.cancel(reason).reason).to(call)
        code = self.reason["error"] if self.reason else self.raised and "failed"
        return partial(calls.answer, id=call, reply=data, error=code)
