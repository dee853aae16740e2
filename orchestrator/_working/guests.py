"""A conversation that a worker runs for someone else: a submitted root, or a sub-agent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from orchestrator._definitions.budget import Budget, RateLimit
from orchestrator._definitions.plan import Target
from orchestrator._definitions.planner import plan_root
from orchestrator._delegating.accounts import Accounts
from orchestrator._delegating.caller import Caller
from orchestrator._delegating.frame import Frame
from orchestrator._delegating.jobs import Work
from orchestrator._delegating.ledger import Ledger
from orchestrator._delegating.protocols import Standing
from orchestrator._delegating.rates import Gate
from orchestrator._delegating.resident import Resident
from orchestrator._remote.messages import Line, Request
from orchestrator._runtime.conversation import Conversation, start
from orchestrator._runtime.engine import Engine
from orchestrator._runtime.launch import Launch
from orchestrator._runtime.services import Services
from orchestrator._store.calls import Taken
from orchestrator._store.journal import StoreJournal
from orchestrator._working.roster import Roster


@dataclass(eq=False)
class Guest:
    caller: Caller
    resident: Resident
    journal: StoreJournal
    root: Callable[[str, Request], Frame]
    """The place for the turn that answers a call."""
    line: Line | None = None
    leftovers: dict[str, set[Work]] = field(default_factory=dict)
    """What each call has left running."""
    times_orphaned: int = 0
    """How many times in a row its caller has been found dead."""

    def abandon(self) -> None:
        """Leave it as a crash would, for another worker to go on with."""
        self.journal.abandon()
        self.resident.abort()


async def admit_root(engine: Engine, roster: Roster, request: Request, taken: Taken) -> Guest:
    who, terms = request.who, request.terms
    assert terms
    keywords = terms.keywords | who.keywords | {"context": request.context}
    launch = Launch(engine, roster.base(who), keywords, one_call=True, account=terms.account)
    target = launch.target(roster.subject(who))
    place = launch.root(call=request.id)
    place.run.is_new = taken.times == 1
    resident = await launch.link(target, request.id, place)
    for ledger in launch.caller.accounts.of(target):
        ledger.take_over(taken.seconds_spent)
    assert launch.services.journal
    return Guest(
        launch.caller, resident, launch.services.journal, lambda call, _: launch.root(call=call)
    )


async def admit_sub_agent(engine: Engine, roster: Roster, request: Request, call: str) -> Guest:
    who, line = request.who, request.line
    assert line and engine.store
    target = plan_root(roster.subject(who), roster.base(who), who.keywords, True)
    engine.models.check_prices(target.site.plan, [Budget(**x.budget) for x in line.ledgers])
    journal = engine.store.journal(run=line.run)
    services = engine.services(journal)
    gate = Gate(engine.counters, None if line.rate_limit is None else RateLimit(**line.rate_limit))
    standing = Standing(request.context, line.depth, line.max_depth, line.max_tree_agents)
    caller = Caller(partial(start, services), standing, _Cleared(), engine.chats)
    conversation = Conversation(services, target, standing, request.id)
    place = engine.root(gate, services, call=call)
    try:
        await conversation.restore(place)
        conversation.keep()
        await journal.save()
    except BaseException:
        journal.abandon()
        await conversation.close()
        raise
    resident = caller.house(conversation, target, place, None)  # its caller times its idleness
    return Guest(caller, resident, journal, partial(_below, engine, gate, services), line)


def _below(engine: Engine, gate: Gate, services: Services, call: str, request: Request) -> Frame:
    """The caller's place in the tree, rebuilt here."""
    line = request.line
    assert line and engine.store
    ledgers = [Ledger(Budget(**x.budget), x.subject, x.key) for x in line.ledgers]
    for ledger in ledgers:
        ledger.share()
    root = engine.root(gate, services, *ledgers, call=call)
    root.headcount = engine.store.headcount(line.turn, line.run)
    root.node.trace_id = line.trace_id
    return root


class _Cleared(Accounts):
    """The caller has counted the call, and is timing it."""

    def __init__(self) -> None:
        super().__init__([], "", "")

    def of(self, target: Target) -> list[Ledger]:
        return []
