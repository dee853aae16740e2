"""Finds the agents that a worker serves, and runs one as a submitted root or as a sub-agent."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from orchestrator._core.delegation.agent_calls import admit_new_agent, admit_restored_agent
from orchestrator._core.delegation.mailbox import Mailbox
from orchestrator._core.run import Run
from orchestrator._core.runtime import Runtime
from orchestrator._core.tree.cancellation import Abortable
from orchestrator._core.tree.resumption import Resumption
from orchestrator._core.tree.scope import AgentSettings, Scope
from orchestrator._limits.ledger import Ledger
from orchestrator._limits.tree_limits import TreeMemory
from orchestrator._limits.turn_budgets import TurnBudgets
from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.agent import AgentLike, AgentOrContract
from orchestrator._spec.declarations.budget import Budget, RateLimit
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.declarations.contracts import BoundContract, contracts_of
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.reader import class_of
from orchestrator._spec.settings import given_fields
from orchestrator._store import conversations
from orchestrator._store.calls import Taken
from orchestrator._store.checkpointer import StoreCheckpointer, checkpointer_of
from orchestrator._store.transaction import Transaction
from orchestrator._temporal.caller.queues import TemporalQueues
from orchestrator._temporal.messages import AgentReference, CallerInfo, CallRequest


class AgentRegistry:
    """Finds agents by name. A request only picks one, and cannot make a worker import anything."""

    def __init__(self, agents: Sequence[AgentLike], defaults: Config) -> None:
        self._agents = list({id(agent): agent for agent in agents}.values())
        self._defaults = given_fields(defaults)
        self.names = sorted({class_of(agent).__name__ for agent in agents})

    def find(self, reference: AgentReference) -> AgentOrContract:
        named = [agent for agent in self._agents if class_of(agent).__name__ == reference.agent]
        if not named:
            raise ConfigError(
                f"{reference.agent} is not served. Its file has: {', '.join(self.names)}. A worker "
                "serves the agents that its file defines and gives a name at its top level."
            )
        classes = [agent for agent in named if isinstance(agent, type)]
        instances = [agent for agent in named if not isinstance(agent, type)]
        found = instances if reference.is_instance or not classes else classes
        if found is classes and len(found) > 1:
            raise ConfigError(
                f"the worker's file has {len(found)} agents that are named {reference.agent}: give "
                "each a name of its own"
            )
        if len(found) != 1:
            raise ConfigError(
                f"an instance of {reference.agent} was asked for. Instances do not travel, so the "
                f"worker's file needs exactly one at its top level, and it has {len(found)}."
            )
        if reference.contract is None:
            return found[0]
        if not (contract := contracts_of(class_of(found[0])).get(reference.contract)):
            raise ConfigError(f"{reference.agent} has no contract '{reference.contract}'")
        return BoundContract(found[0], contract)

    def defaults_for(self, reference: AgentReference) -> Config:
        """Lay the caller's default settings over the worker's, whose model is the fallback."""
        named = {k: v for k, v in reference.base.items() if k != "model" or v is not None}
        return Config(**self._defaults | named)


@dataclass(eq=False)
class HostedAgent:
    run: Run
    mailbox: Mailbox
    caller: CallerInfo | None = None
    background_work: dict[str, set[Abortable]] = field(default_factory=dict)
    """The background work that each call has left running."""
    times_orphaned: int = 0
    """How many checks in a row have found the agent's caller dead."""
    start_details: dict[str, Any] = field(default_factory=dict)
    """The waits of a submitted run before it started, when it had no node to record them in."""

    @property
    def checkpointer(self) -> StoreCheckpointer:
        return checkpointer_of(self.run.services)

    @property
    def root_id(self) -> str:
        return self.checkpointer.root_id(self.mailbox.agent.id)

    def is_owned(self, transaction: Transaction) -> bool:
        return self.checkpointer.claim_id in conversations.live_claims(transaction, self.root_id)

    def is_orphan(self, live_owners: set[int]) -> bool:
        return self.caller is not None and self.caller.caller not in live_owners

    async def leave_sandboxes(self) -> None:
        """Keep its guests when it stops, in case this worker is the one that resumes it."""
        if not self.mailbox.busy:
            self.mailbox.set_paused(True)
            await self.mailbox.agent.park()
            self.mailbox.agent.leave_sandboxes()

    def suspend(self) -> None:
        """Stop the agent as a shutdown would, so that its turn can resume later."""
        self.checkpointer.freeze()
        self.mailbox.abort()

    def abandon(self) -> None:
        """Leave the agent as a crash would, for another worker to resume."""
        self.checkpointer.abandon()
        self.mailbox.abort()


async def host_root(
    runtime: Runtime, registry: AgentRegistry, request: CallRequest, taken: Taken
) -> HostedAgent:
    """Start a submitted run, or resume one that another worker began."""
    reference, stored = request.reference, request.options
    assert stored
    options = stored.keywords | reference.keywords | {"context": request.context}
    defaults = registry.defaults_for(reference)
    run = Run(runtime, defaults, options, one_call=True, account=stored.account)
    target = run.target(registry.find(reference))
    assert isinstance(runtime.queues, TemporalQueues)
    temporal, limiter = runtime.queues.client, run.services.rate_limiter
    was_admitted = taken.times > 1
    if was_admitted and limiter.waits:  # the last worker may have left it still waiting
        has_begun = partial(conversations.has_had_a_turn, id=request.id)
        was_admitted = await temporal.database.read(has_begun)
    # The agents that this one waits for may need a slot for their own sub-agents before they stop.
    lends = limiter.waits and limiter.limit and limiter.limit.max_running_agents
    root = run.root_scope(call_id=request.id)
    with temporal.lend_slot(request.id) if lends else nullcontext():
        admit = admit_restored_agent if was_admitted else admit_new_agent
        mailbox = await run.start_conversation(target, root, stored_id=request.id, admit=admit)
    for ledger in run.delegator.budgets.ledgers_for(target):
        ledger.take_over(taken.seconds_spent if was_admitted else 0)
    return HostedAgent(run, mailbox, start_details=root.node.details)


async def host_sub_agent(
    runtime: Runtime, registry: AgentRegistry, request: CallRequest, call_id: str
) -> HostedAgent:
    """Start a sub-agent, or restore it. Its caller admits it, counts its calls and times them."""
    reference, caller = request.reference, request.caller
    assert caller
    rate_limit = None if caller.rate_limit is None else RateLimit(**caller.rate_limit)
    options = reference.keywords | {"context": request.context, "rate_limit": rate_limit}
    options["labels"] = caller.labels
    run = Run(runtime, registry.defaults_for(reference), options, part_of=caller.run)
    run.delegator.budgets = _NoBudgets()
    root = root_scope_for(run, request, call_id)
    target = run.target(registry.find(reference), above=[each.budget for each in root.ledgers])
    mailbox = await run.start_conversation(
        target,
        root,
        stored_id=request.id,
        admit=lambda scope: nullcontext(lambda: None),
        idle_timeout=math.inf,
    )
    return HostedAgent(run, mailbox, caller)


def root_scope_for(run: Run, request: CallRequest, call_id: str) -> Scope:
    """Create a call's root scope. For a sub-agent, it mirrors the caller's place in the tree."""
    root = run.root_scope(call_id=call_id)
    root.host_call.turn_id = request.turn
    root.host_call.seconds_used = 0 if request.is_resumed else None
    if caller := request.caller:
        root.host_call.decisions, root.in_a_cast = caller.decisions, caller.in_a_cast
        root.host_call.approved_tools = caller.approved_tools
        if decision := caller.decisions.get(caller.resuming):
            root.host_call.resumption = Resumption(caller.resuming, is_denial=not decision.approved)
        root.ledgers = tuple(Ledger(Budget(**x.budget), x.subject, x.key) for x in caller.ledgers)
        for ledger in root.ledgers:
            ledger.share()
        root.exposure.add(request.attachments.exposed_by)
        root.depth = caller.depth - 1
        root.agent = AgentSettings(
            max_depth=caller.max_depth, max_tree_agents=caller.max_tree_agents
        )
        root.memory = TreeMemory(limit=caller.max_tree_memory)
        root.turn_counter = run.runtime.queues.turn_counter(caller.turn, caller.run)
        root.node.trace_id = caller.trace_id
    return root


class _NoBudgets(TurnBudgets):
    """Leaves out a contract's budget, because the caller has already applied it."""

    def ledgers_for(self, target: Target) -> list[Ledger]:
        return []
