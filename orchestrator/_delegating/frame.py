"""A place in a run's tree: what work there is traced under, charged to, and ended with."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import anyio

from orchestrator._definitions.context import Context
from orchestrator._definitions.errors import ConfigError, OutcomeError, Refusal
from orchestrator._definitions.events import EVENTS, Event
from orchestrator._definitions.trace import Kind, Node
from orchestrator._definitions.usage import Usage
from orchestrator._delegating.jobs import Job, Work
from orchestrator._delegating.ledger import Ledger
from orchestrator._delegating.prices import Rates, cost_at
from orchestrator._delegating.rates import Gate

PREVIEW = 2000
"""How much of a value the trace keeps."""
_MAX_CHILDREN = 10_000

logger = logging.getLogger("orchestrator")
_charging = threading.Lock()  # sync tools charge from their own threads


@dataclass(eq=False)
class Run:
    """One call by the host, and all that comes of it."""

    emit: Callable[[Event], None]
    spawn: Callable[[Callable[[], Coroutine[Any, Any, None]]], None]
    """Starts a task that the orchestrator owns."""
    gate: Gate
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
class Headcount:
    """The sub-agents started in one turn of a root agent."""

    started: int = 0

    def release(self) -> None:
        self.started -= 1


@dataclass(eq=False, slots=True)
class Frame:
    run: Run
    node: Node
    parent: "Frame | None"
    ledgers: tuple[Ledger, ...]
    """Every budget above this place, outermost first."""
    headcount: Headcount
    work: set[Work] = field(default_factory=set)
    """Long-lived sub-agents and casts, at any depth below. No cancel scope here holds them."""

    @classmethod
    def root(cls, run: Run, *ledgers: Ledger) -> "Frame":
        """The host's place. Its node only collects, and is not part of the trace."""
        return cls(
            run, Node("group", "", secrets.token_hex(16), None, 0), None, ledgers, Headcount()
        )

    @contextmanager
    def child(self, kind: Kind, name: str, input: str = "", **details: Any) -> Iterator["Frame"]:
        """Trace one piece of work. It ends as `ok`, unless it raises or is marked otherwise."""
        above = self.node
        parent = above if self.parent else None
        node = Node(kind, name, above.trace_id, parent, time.time(), input, details)
        if len(above.children) < _MAX_CHILDREN:
            above.children.append(node)
        else:
            above.omitted += 1
        started, ended = EVENTS[kind]
        self.run.emit(started(node))
        try:
            yield Frame(self.run, node, self, self.ledgers, self.headcount)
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
            self.run.emit(ended(node))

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
            for frame in self.lineage():
                frame.node.usage += usage
            for ledger in self.ledgers:
                ledger.charge(usage)
        self.run.gate.spend(usage.tokens)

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
        if usage.cost is None and self.cost_is_capped:
            raise ConfigError(
                "max_cost cannot hold over usage with no price: pass cost= to add_usage, or give "
                "the budget rates="
            )
