"""A place in a run's tree. Work is traced under its scope, charged to it, and ended with it."""

import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, TypeAlias

import anyio

from orchestrator._core.tree.cancellation import Abortable, Job, Spawn
from orchestrator._core.tree.checkpoints import Checkpointer
from orchestrator._core.tree.exposure import Exposure
from orchestrator._core.tree.extra_nodes import ExtraNode
from orchestrator._core.tree.listeners import Listener, Listeners
from orchestrator._core.tree.resumption import Resumption
from orchestrator._display.states import CALL, WITHDRAWN
from orchestrator._limits.ledger import Ledger
from orchestrator._limits.prices import Rates, cost_at
from orchestrator._limits.rate_limiter import RateLimiter
from orchestrator._limits.rate_queues import QueuedWork, RateRefusal
from orchestrator._limits.tree_limits import TraceMemory, TreeMemory, TurnCounter
from orchestrator._records.approvals import ApprovalRequest, Decision
from orchestrator._records.errors import CancelCall, ConfigError, OutcomeError
from orchestrator._records.events import EVENTS, Event
from orchestrator._records.folding import MAX_CHILDREN, Folding
from orchestrator._records.origins import origin_of
from orchestrator._records.outcome import ChangedFiles
from orchestrator._records.secrets import Secrets
from orchestrator._records.trace import (
    CUT_OFF,
    EXPOSED_BY,
    NO_USAGE,
    PREVIEW_LENGTH,
    Kind,
    Node,
    Usage,
    count_children,
)
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.config import fenced_language
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.validation.schema import Schema
from sandbox.embedding import MemoryAccount, Mounted, PerProcess

logger = logging.getLogger("orchestrator")
_charging = PerProcess(threading.Lock)  # sync tools report usage from their own threads
CURRENT_NODE = ContextVar[Node | None]("node", default=None)
"""The work for which the user's code was called, so that a question can say who asks it."""


OnApproval: TypeAlias = Callable[[ApprovalRequest], bool | str | Awaitable[bool | str]]


@dataclass(frozen=True, slots=True)
class RunServices:
    """What any work in a run may use. Nothing here leads to an agent, a tool or a model."""

    id: str
    """Waiting work is served in rotation by this id. One tree's agents on a worker share it."""
    checkpointer: Checkpointer
    rate_limiter: RateLimiter
    ledgers: list[Ledger]
    """Those of the budget that the host gave."""
    listeners: Listeners
    on_approval: OnApproval | None
    spawn: Spawn
    check_process: Callable[[], None]
    """Raises if this process is a fork of the one that the run began in."""
    secrets: Secrets
    mounts: dict[str, Mounted] = field(default_factory=dict)
    """Those that the host has given. A stored conversation has only their names, and no paths."""


class StartedAgent(Protocol):
    id: str
    spec: AgentSpec
    context: Mapping[str, Any]
    memory: MemoryAccount
    exposure: Exposure
    returns: Schema | None


class AgentSettings(NamedTuple):
    """What the work below an agent has to know about it. Its limits include its callers'."""

    name: str = ""
    fenced_language: str | None = None
    """Its language, if its model writes code in fenced blocks."""
    max_depth: int | None = None
    max_tree_agents: int | None = None
    returns: Schema | None = None


@dataclass(eq=False)
class HostCall:
    """One call that the host program makes, such as an `execute` or one message to a chat."""

    id: str = ""
    """Set if the call came through a queue, and may therefore move between processes."""
    details: dict[str, Any] = field(default_factory=dict)
    """Is added to the details of the turn that answers the call."""
    job: Job = field(default_factory=Job)
    error: Exception | None = None
    paid_tools: set[str] = field(default_factory=set)
    """The tools that have reported usage. A budget that is used up refuses more calls to them."""
    turn_id: str = ""
    """Set if the turn that answers it has an id that does not depend on this call."""
    seconds_used: float | None = None
    """Set if that turn resumes after a pause or a crash, to how long it had run."""
    decisions: dict[str, Decision] = field(default_factory=dict)
    """A person's replies, by the ids of the calls that wait for them."""
    resumption: Resumption = field(default_factory=Resumption)
    check_delivery: Callable[[], None] | None = None
    """Is called when a chat's message is first in its queue. It raises `CancelCall` to refuse."""
    listeners: list[Listener] = field(default_factory=list)
    """These hear the events of this call alone."""
    approved_tools: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Those that a person has approved for the whole turn, each with the sources that they saw."""

    def fail(self, error: Exception) -> None:
        """Bring an error to the host from a task that nobody is waiting on."""
        if self.job.done:
            logger.error("a cast failed after the run that sent it had ended", exc_info=error)
        else:
            self.error = self.error or error
            self.job.abort()


@dataclass(eq=False, slots=True)
class Scope:
    """A child starts with its parent's value for each field that the constructor takes."""

    run: RunServices
    host_call: HostCall
    node: Node
    """Its node in the trace. A root scope's node only collects the others, and is never shown."""
    context: Mapping[str, Any]
    ledgers: tuple[Ledger, ...] = ()
    """The ledger of every budget above this scope, outermost first."""
    parent: "Scope | None" = None
    position: int = 0
    """Its index among its parent's children."""
    depth: int = -1
    """The depth of the agent that works here. A root agent's is 0, and the host's is -1."""
    agent: AgentSettings = field(default_factory=AgentSettings)
    turn_counter: TurnCounter = field(default_factory=TurnCounter)
    memory: MemoryAccount = field(default_factory=MemoryAccount)
    """Counts the host's memory that is held for the work here."""
    trace_memory: TraceMemory | None = None
    """Set by the turn of the highest agent above this scope in this process."""
    top_id: str = ""
    """The id of the highest conversation above this scope in this process, if there is one."""
    in_a_cast: bool = False
    """Whether nobody above waits for the work here, so that it cannot pause."""
    extra_nodes: tuple[ExtraNode, ...] = ()
    """The nodes at or above this scope that began when there was no room, outermost first."""
    exposure: Exposure = field(default_factory=Exposure)
    """That of the agent that works here, or of what the host has to give."""

    call_id: str = field(default="", init=False)
    """For an agent's call to a tool or a sub-agent, an id that outlasts a pause or a crash."""
    is_resumed: bool = field(default=False, init=False)
    """For a turn, whether it had begun before a pause or a crash."""
    has_begun: bool = field(default=False, init=False)
    """For a call, whether it has got past its approval, its limits and its locks."""
    own_usage: Usage = field(default=NO_USAGE, init=False)
    """The part of its node's usage that is not its children's."""
    background: set[Abortable] = field(default_factory=set, init=False)
    """The long-lived sub-agents and casts that were started here or below, until they end."""
    changed_files: ChangedFiles | None = field(default=None, init=False)
    """For a turn that has ended, what its agent did to its working folder."""
    folding: Folding | None = field(default=None, init=False)
    """Set once its node has had an extra child."""

    @property
    def id(self) -> str:
        return self.node.id

    @property
    def outcome_fields(self) -> dict[str, Any]:
        """What the outcome of the turn here has, beside its value or its reason."""
        return {"trace": self.node, **(self.changed_files._asdict() if self.changed_files else {})}

    @property
    def queued_call(self) -> str:
        """The id of the call that brought the work here, if that came through a queue."""
        return self.host_call.id

    @property
    def listeners(self) -> list[Listener]:
        return self.run.listeners.with_(self.host_call.listeners)

    @property
    def is_streamed(self) -> bool:
        """Whether anybody wants the deltas of the work here."""
        return any(listener.deltas for listener in self.listeners)

    @property
    def is_recorded(self) -> bool:
        """Whether anybody wants all the events of the work here, now or later."""
        return any(listener.deltas or listener.is_recording for listener in self.listeners)

    @property
    def is_followed(self) -> bool:
        """Whether anybody wants events of the work here as they happen."""
        return any(listener.deltas or not listener.is_recording for listener in self.listeners)

    @property
    def answers_the_host(self) -> bool:
        """Whether this is the turn that its host call asked for, and not one below that."""
        return self.parent is not None and self.parent.parent is None

    @property
    def turn_id(self) -> str:
        """The id of the turn that runs here. It is kept if the turn pauses or moves."""
        call = self.host_call
        return self.call_id or (self.answers_the_host and (call.turn_id or call.id)) or self.id

    @contextmanager
    def child(
        self, kind: Kind, name: str, input: str = "", call_id: str = "", **details: Any
    ) -> Iterator["Scope"]:
        """Trace one piece of work. It ends as `ok`, unless it raises or is marked otherwise."""
        above = self.node
        parent = above if self.parent else None
        node = Node(kind, name, above.trace_id, parent, time.time(), input, details)
        scope = Scope(*_inherited_fields(self))
        scope.node, scope.parent, scope.position = node, self, count_children(above)
        scope.call_id = call_id
        if call_id or kind == "agent":
            details[CALL] = scope.turn_id
        trace_memory = self.trace_memory
        extra = self._add_child(scope)
        started, ended = EVENTS[kind]
        self._emit_and_trace(started(node))
        self.run.checkpointer.record_scope(scope)
        try:
            yield scope
        except (CancelCall, OutcomeError) as error:
            node.fail(
                error.reason.error,
                self.run.secrets.hide_in_text(error.reason.message)[:PREVIEW_LENGTH],
            )
            _note_origin(node, error.reason.cause, error)
            raise
        except Exception as error:
            node.fail("failed", self.run.secrets.hide_in_error(error)[:PREVIEW_LENGTH])
            _note_origin(node, error)
            raise
        except BaseException:
            node.status = "cancelled"
            if node.details.get("approved"):
                node.result = CUT_OFF
            raise
        finally:
            node.ended = time.time()
            if node.status == "running":
                node.status = "ok"
            if scope.answers_the_host and self.host_call.resumption.is_withdrawn:
                details[WITHDRAWN] = True
            if trace_memory:
                scope.count_in_trace(node, whole_output=scope.depth == 0)
            if extra:
                extra.settle()
            self.run.checkpointer.record_scope(scope)
            self._emit_and_trace(ended(node))

    def _add_child(self, child: "Scope") -> ExtraNode | None:
        """Add a child's node to this one. If there is no room for it, it may be folded later."""
        memory = self.trace_memory
        # A snippet can make any number of calls, so those are the nodes that a full trace folds.
        is_full = self.node.kind == "snippet" and memory and memory.is_full
        self.node.children.append(child.node)
        if child.position < MAX_CHILDREN and not is_full:
            return None
        self.folding = self.folding or Folding(self.node)
        extra = ExtraNode(
            child.node, child.position, self.folding, memory, child.background, self.extra_nodes
        )
        child.extra_nodes += (extra,)
        return extra

    def count_in_trace(self, node: Node, *, whole_output: bool = False) -> None:
        """Count a node that is here or below in the trace's memory, which may trim it."""
        assert self.trace_memory
        size = self.trace_memory.keep(node, whole_output=whole_output)
        for extra in self.extra_nodes:
            extra.size += size

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener.notify(event)

    def _emit_and_trace(self, event: Event) -> None:
        listeners = self.run.listeners
        for listener in listeners.tracer, *listeners.with_(self.host_call.listeners):
            listener.notify(event)

    def enter_agent(self, agent: StartedAgent) -> None:
        """Make this the scope of an agent's work, one level below that agent's caller."""
        spec = agent.spec
        self.agent = AgentSettings(
            spec.name,
            fenced_language(spec.config),
            self._tightened("max_depth", spec),
            self._tightened("max_tree_agents", spec),
            agent.returns,
        )
        self.exposure = agent.exposure
        self.depth += 1
        self.context = agent.context
        self.memory = agent.memory
        self.top_id = self.top_id or agent.id

    def memory_for(self, spec: AgentSpec) -> MemoryAccount:
        """Make the account of an agent that is called from here. It lasts as long as the agent."""
        return TreeMemory(self.memory, self._own_limit("max_tree_memory", spec))

    def _tightened(self, setting: str, spec: AgentSpec) -> int | None:
        limits = (getattr(self.agent, setting), self._own_limit(setting, spec))
        return min((limit for limit in limits if limit is not None), default=None)

    def _own_limit(self, setting: str, spec: AgentSpec) -> int | None:
        # A default that a sub-agent merely inherited must not undo a limit that the root raised.
        applies = self.depth < 0 or setting in spec.own_settings
        limit: int | None = getattr(spec.config, setting)
        return limit if applies else None

    def expose(self, source: str) -> None:
        """Note that what the call here gives is about to reach its agent, and is untrusted."""
        self.node.details[EXPOSED_BY] = [source]
        self.exposure.add([source])

    def track(self, work: Abortable) -> Callable[[], None]:
        """Have background work end if this scope, or any above it, is killed or cancelled.

        Call the returned function once the work has ended. It does not keep the scopes alive.
        """
        backgrounds = [scope.background for scope in self._with_ancestors()]
        for background in backgrounds:
            background.add(work)
        extra_nodes = self.extra_nodes

        def untrack() -> None:
            for background in backgrounds:
                background.discard(work)
            for extra in reversed(extra_nodes):
                extra.settle()

        return untrack

    def check_spending(self) -> None:
        """Cancel the call if a budget above this scope has run out of tokens or money."""
        for ledger in self.ledgers:
            ledger.check("max_tokens", "max_cost")

    async def admit_spending(self) -> None:
        """Check the budgets and the rate limit, before the user's code that may cost tokens."""
        waiter = QueuedWork(self.node.details, self.most_time_left)
        await self.run.rate_limiter.admit("spending", waiter, self.try_spending)

    async def try_spending(self, requests: int = 0) -> RateRefusal | None:
        """Check the budgets, and then ask the rate limit once. Return its refusal, if any."""
        await self.run.checkpointer.refresh(self.ledgers)
        self.check_spending()
        refusal = await self.run.rate_limiter.try_spending(requests)
        self.check_spending()  # other requests may have ended while a store was being asked
        return refusal

    @property
    def cost_is_capped(self) -> bool:
        by_budget = any(ledger.budget.max_cost is not None for ledger in self.ledgers)
        return by_budget or self.run.rate_limiter.caps_cost

    @property
    def rates(self) -> Rates | None:
        """The `rates` of the nearest budget that has any."""
        return next((x.budget.rates for x in reversed(self.ledgers) if x.budget.rates), None)

    def charge(self, usage: Usage) -> None:
        """Count what was spent here: in the trace, in every budget above, and in the rate limit."""
        with _charging.get():
            self.own_usage += usage
        self.add_usage(usage, self.ledgers)
        self.run.checkpointer.record_scope(self)
        self.run.rate_limiter.spend(usage)

    def add_usage(self, usage: Usage, ledgers: Iterable[Ledger]) -> None:
        """Add usage to this node, to all the nodes above it, and to these ledgers."""
        with _charging.get():
            for scope in self._with_ancestors():
                scope.node.usage += usage
            for ledger in ledgers:
                ledger.charge(usage)

    def show_budgets(self, ledgers: list[Ledger]) -> None:
        if lines := [line for ledger in ledgers for line in ledger.summary()]:
            self.node.details.setdefault("budgets", []).extend(lines)

    def most_time_left(self) -> float:
        """Say how long work here can last. It may get less, if calls share a `max_duration`."""
        with self.host_call.resumption.true_deadlines(), ExitStack() as clocks:
            for ledger in self.ledgers:
                clocks.enter_context(ledger.latest_deadlines())
            return anyio.current_effective_deadline() - anyio.current_time()

    @contextmanager
    def user_context(self, *, with_deadline: bool = True) -> Iterator[Context]:
        """Make the `Context` for one call to the user's code, such as a tool.

        The deadline is slow to find, so it can be left out for code that is not given the context.
        """
        left = math.inf
        if with_deadline:
            left = anyio.current_effective_deadline() - anyio.current_time()
        deadline = None if left == math.inf else time.monotonic() + max(left, 0)
        context = Context(self.context, deadline, self._charge_reported, self.turn_id)
        outer = CURRENT_NODE.get()
        CURRENT_NODE.set(self.node)
        try:
            yield context
        except anyio.get_cancelled_exc_class():
            context._cancelled = True
            raise
        finally:
            CURRENT_NODE.set(outer)

    def _charge_reported(self, usage: Usage) -> None:
        self.run.check_process()
        if self.node.kind == "tool":
            self.host_call.paid_tools.add(self.node.name)
        if usage.cost is None and (rates := self.rates):
            usage = replace(usage, cost=cost_at(rates, usage.input_tokens, usage.output_tokens))
        self.charge(usage)
        self.run.checkpointer.save_soon()  # the code that reported it may run on for long
        if usage.cost is None and self.cost_is_capped:
            raise ConfigError(
                "max_cost cannot hold over usage with no price: pass cost= to add_usage, or give "
                "the budget rates="
            )

    def _with_ancestors(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


# `dataclasses.replace` would take several times as long, and each call makes a scope.
_inherited_fields = attrgetter(*(each.name for each in fields(Scope) if each.init))


def _note_origin(node: Node, *errors: BaseException | None) -> None:
    """Record where the user's code raised the first of these exceptions that came through it."""
    or_installed = node.error == "failed"  # a `model_error` comes from a provider's package
    for error in errors:
        if error is not None and (origin := origin_of(error, or_installed=or_installed)):
            node.details["raised"] = origin
            return
