"""A place in a run's tree: what work there is traced under, charged to, and ended with."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import anyio

from orchestrator._definitions.context import Context
from orchestrator._definitions.errors import ConfigError, OutcomeError, Refusal
from orchestrator._definitions.events import EVENTS, Event
from orchestrator._definitions.trace import Kind, Node, adopt, count
from orchestrator._definitions.usage import NOTHING, Usage
from orchestrator._delegating.headcount import Headcount
from orchestrator._delegating.jobs import Job, Work
from orchestrator._delegating.ledger import Ledger
from orchestrator._delegating.prices import Rates, cost_at
from orchestrator._delegating.protocols import Journal, Spawn
from orchestrator._delegating.rates import Gate

PREVIEW = 2000
"""How much of a value the trace keeps."""

logger = logging.getLogger("orchestrator")
_charging = threading.Lock()  # sync tools charge from their own threads


@dataclass(eq=False)
class Run:
    """One call by the host, and all that comes of it."""

    emit: Callable[[Event], None]
    spawn: Spawn
    gate: Gate
    journal: Journal | None = None
    headcount: Callable[[str, str], Headcount] = Headcount
    """Makes the one for a root agent's turn, from the turn's key and the agent's id."""
    call: str = ""
    """On a worker, the id of the call that this run answers."""
    worker: str = ""
    is_new: bool = False
    """Whether its root agent has yet to be admitted, though the store already has it."""
    job: Job = field(default_factory=Job)
    error: Exception | None = None
    paid_tools: set[str] = field(default_factory=set)
    """The tools that have reported usage, which a spent budget therefore refuses."""

    def fail(self, error: Exception) -> None:
        """Bring an error to the host from a task that nobody is waiting on."""
        if self.job.done:
            logger.error("a cast failed after the run that sent it had ended", exc_info=error)
        else:
            self.error = self.error or error
            self.job.abort()


@dataclass(eq=False, slots=True)
class Frame:
    run: Run
    node: Node
    parent: "Frame | None"
    ledgers: tuple[Ledger, ...]
    """Every budget above this place, outermost first."""
    headcount: Headcount
    top: str = ""
    """The id of the highest conversation above it in this process, once there is one."""
    position: int = 0
    """Among its parent's children."""
    own_usage: Usage = NOTHING
    """The part of its node's usage that is not its children's."""
    _id: str = ""
    work: set[Work] = field(default_factory=set)
    """Long-lived sub-agents and casts, at any depth below. No cancel scope here holds them."""

    @classmethod
    def root(cls, run: Run, *ledgers: Ledger) -> "Frame":
        """The host's place. Its node only collects, and is not part of the trace."""
        return cls(
            run, Node("group", "", secrets.token_hex(16), None, 0), None, ledgers, Headcount()
        )

    @property
    def id(self) -> str:
        self._id = self._id or secrets.token_hex(12)
        return self._id

    @property
    def key(self) -> str:
        """Names the turn that runs here, also when it has moved from another worker."""
        return self.run.call if self.answers_a_call else self.id

    @property
    def answers_a_call(self) -> bool:
        return bool(self.run.call and self.parent and not self.parent.parent)

    @contextmanager
    def child(self, kind: Kind, name: str, input: str = "", **details: Any) -> Iterator["Frame"]:
        """Trace one piece of work. It ends as `ok`, unless it raises or is marked otherwise."""
        above = self.node
        parent = above if self.parent else None
        node = Node(kind, name, above.trace_id, parent, time.time(), input, details)
        frame = Frame(self.run, node, self, self.ledgers, self.headcount, self.top, count(above))
        adopt(above, node)
        started, ended = EVENTS[kind]
        self.run.emit(started(node))
        frame.note()
        try:
            yield frame
        except (Refusal, OutcomeError) as error:
            node.fail(error.reason.error, error.reason.message[:PREVIEW])
            raise
        except Exception as error:
            node.fail("failed", str(error)[:PREVIEW])
            raise
        except BaseException:
            node.status = "cancelled"
            raise
        finally:
            node.ended = time.time()
            if node.status == "running":
                node.status = "ok"
            frame.note()
            self.run.emit(ended(node))

    @contextmanager
    def waiting(self, name: str, input: str, conversation: str) -> Iterator[None]:
        """Give a queued message a node in the store alone, so that a crash cannot hide it."""
        journal = self.run.journal
        assert journal
        details, top = {"conversation": conversation}, self.top or conversation
        node = Node("agent", name, self.node.trace_id, None, time.time(), input, details)
        frame = Frame(self.run, node, self, (), self.headcount, top, count(self.node))
        journal.note(frame)
        journal.save_soon(self.run.spawn)
        yield
        journal.erase(frame)

    def note(self) -> None:
        if self.run.journal:
            self.run.journal.note(self)

    async def save(self) -> None:
        if self.run.journal:
            await self.run.journal.save()

    async def refresh(self, ledgers: Iterable[Ledger]) -> None:
        if self.run.journal:
            await self.run.journal.refresh(ledgers)

    def lineage(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.parent

    def track(self, work: Work) -> None:
        for frame in self.lineage():
            frame.work.add(work)

    def untrack(self, work: Work) -> None:
        for frame in self.lineage():
            frame.work.discard(work)

    def note_budgets(self, ledgers: list[Ledger]) -> None:
        if lines := [line for ledger in ledgers for line in ledger.statement()]:
            self.node.details.setdefault("budgets", []).extend(lines)

    def check_spending(self) -> None:
        for ledger in self.ledgers:
            ledger.check("max_tokens", "max_cost")

    async def admit_spending(self) -> None:
        """Before anything that costs tokens: a model's request, or host code that reports some."""
        await self.refresh(self.ledgers)
        self.check_spending()
        await self.run.gate.admit_request()

    @property
    def cost_is_capped(self) -> bool:
        return any(ledger.budget.max_cost is not None for ledger in self.ledgers)

    @property
    def rates(self) -> Rates | None:
        """The inline rates of the nearest budget that has any."""
        return next((x.budget.rates for x in reversed(self.ledgers) if x.budget.rates), None)

    def charge(self, usage: Usage) -> None:
        with _charging:
            self.own_usage += usage
        self._add(usage, self.ledgers)
        self.note()
        self.run.gate.spend(usage.tokens)

    def absorb(self, usage: Usage) -> None:
        """Count what a worker spent below here. It has charged all that is in the store itself."""
        self._add(usage, [ledger for ledger in self.ledgers if ledger.elsewhere is None])

    def _add(self, usage: Usage, ledgers: Iterable[Ledger]) -> None:
        with _charging:
            for frame in self.lineage():
                frame.node.usage += usage
            for ledger in ledgers:
                ledger.charge(usage)

    def most_time_left(self) -> float:
        """Work here may be ended sooner than this, as calls drain a `max_duration` together."""
        with ExitStack() as clocks:
            for ledger in self.ledgers:
                clocks.enter_context(ledger.unhurried())
            return anyio.current_effective_deadline() - anyio.current_time()

    @contextmanager
    def context(self, values: Mapping[str, Any]) -> Iterator[Context]:
        """The `Context` for one call into the host's code."""
        left = anyio.current_effective_deadline() - anyio.current_time()
        deadline = None if left == math.inf else time.monotonic() + max(left, 0)
        context = Context(values, deadline, self._charge_reported)
        try:
            yield context
        except anyio.get_cancelled_exc_class():
            context._cancelled = True
            raise

    def _charge_reported(self, usage: Usage) -> None:
        if self.node.kind == "tool":
            self.run.paid_tools.add(self.node.name)
        if usage.cost is None and (rates := self.rates):
            usage = replace(usage, cost=cost_at(rates, usage.input_tokens, usage.output_tokens))
        self.charge(usage)
        if self.run.journal:  # the code that reports it may run on for long
            self.run.journal.save_soon(self.run.spawn)
        if usage.cost is None and self.cost_is_capped:
            raise ConfigError(
                "max_cost cannot hold over usage with no price: pass cost= to add_usage, or give "
                "the budget rates="
            )
