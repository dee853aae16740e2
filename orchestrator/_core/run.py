"""A run: all that follows from one start by the host program, such as `execute` or `start`."""

import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import anyio

from orchestrator._core.conversation.conversation import Conversation
from orchestrator._core.delegation.agent_calls import Admission, admit_new_agent
from orchestrator._core.delegation.delegator import Delegator
from orchestrator._core.delegation.mailbox import Mailbox
from orchestrator._core.runtime import Runtime
from orchestrator._core.tree.call_records import CallRecords
from orchestrator._core.tree.cancellation import STOPPED, abort_all
from orchestrator._core.tree.checkpoints import StoredOptions
from orchestrator._core.tree.exposure import THE_TASK, Exposure
from orchestrator._core.tree.listeners import NEXT_CALLS_LISTENER
from orchestrator._core.tree.scope import HostCall, RunServices, Scope, logger
from orchestrator._limits.ledger import Ledger
from orchestrator._limits.rate_limiter import RateLimiter
from orchestrator._limits.turn_budgets import TurnBudgets
from orchestrator._model.prompts.feedback import with_cut_off_calls
from orchestrator._records.errors import StoreError
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.trace import NO_USAGE, Node, Usage
from orchestrator._spec.declarations.agent import AgentOrContract
from orchestrator._spec.declarations.budget import Budget
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.declarations.contracts import BoundContract
from orchestrator._spec.declarations.options import CheckedOptions, portable
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.attachments import NO_ATTACHMENTS, Attachments
from orchestrator._spec.reading.reader import read_root
from orchestrator._spec.settings import given_fields


class Run:
    """Resolves the options of one start by the host, and creates its root scopes.

    Args:
        runtime: What the orchestrator's runs share.
        defaults: The orchestrator's settings.
        options: The keywords of the start.
        one_call: Whether the host makes only one call, as with `execute`.
        account: The key of the budget's ledger, if the run has begun in another process.
        part_of: The id of a root agent, if this run only holds a sub-agent of its tree.
    """

    def __init__(
        self,
        runtime: Runtime,
        defaults: Config,
        options: Mapping[str, Any],
        *,
        one_call: bool = False,
        account: str | None = None,
        part_of: str = "",
    ) -> None:
        runtime.check_open()
        self.runtime = runtime
        self.options = CheckedOptions(**options)
        self._defaults = defaults
        self._settings = self.options.agent_settings()
        self._context = dict(self.options.context or {})
        self._targets: dict[object, Target] = {}
        self._root_budgets: tuple[Budget, ...] = ()
        budget = self.options.budget
        if one_call and budget and budget.max_calls is not None:
            # The host makes one call, so the calls worth counting are those that the root makes.
            self._root_budgets = (
                Budget(max_calls=budget.max_calls, on_exceeded=budget.on_exceeded),
            )
            budget = budget.model_copy(update={"max_calls": None})
        account = account or secrets.token_hex(12)
        self.stored_options = StoredOptions(portable(given_fields(self.options)), account, one_call)
        self.checkpointer = runtime.storage.checkpointer(
            self.stored_options, part_of, runtime.spawn
        )
        id = part_of or account
        budgets = TurnBudgets([budget] if budget else [], "this run", account)
        counters = runtime.storage.rate_counters
        self.services = RunServices(
            id=id,
            checkpointer=self.checkpointer,
            rate_limiter=RateLimiter(counters, runtime.rate_queues, self.options.rate_limit, id),
            ledgers=budgets.overall,
            listeners=runtime.listeners.labelled(self.options.labels),
            on_approval=runtime.on_approval,
            spawn=runtime.spawn,
            check_process=runtime.check_process,
            secrets=runtime.secrets,
        )
        self.delegator = Delegator(runtime, budgets, runtime.chats, CallRecords())

    def target(
        self, agent: AgentOrContract, *, scripts_only: bool = False, above: Iterable[Budget] = ()
    ) -> Target:
        """Read and check the definitions of an agent and all below it.

        With `scripts_only`, the agent itself needs no model. `above` lists the budgets that apply
        to it in another process.
        """
        key = (id(agent.agent), agent.contract) if isinstance(agent, BoundContract) else id(agent)
        if key not in self._targets:
            target = read_root(agent, self._defaults, self._settings, self.options.delegations)
            budgets = [
                *above,
                self.options.budget,
                target.contract.budget if target.contract else None,
                Budget(max_cost=limit.max_cost) if (limit := self.options.rate_limit) else None,
            ]
            self.runtime.models.check_prices(target.spec, budgets, scripts_only=scripts_only)
            self._targets[key] = replace(target, budgets=self._root_budgets)
        return self._targets[key]

    def queued_target(self, agent: AgentOrContract, queue: str) -> Target:
        """Read the definition of an agent that another process is to run."""
        return read_root(agent, self._defaults, self._settings, self.options.delegations, queue)

    def root_scope(self, *ledgers: Ledger, call_id: str = "") -> Scope:
        """Create the scope from which the host makes one call."""
        collector = Node("group", "", secrets.token_hex(16), None, 0)
        exposure = Exposure([THE_TASK] if self.options.untrusted else ())
        call = HostCall(call_id)
        return Scope(self.services, call, collector, self._context, ledgers, exposure=exposure)

    async def perform(
        self, root: Scope, call: Callable[[], Awaitable[Ok | Cancel]], *, ends_run: bool
    ) -> Ok | Cancel:
        """Make one call for the host, and save what it did, however it ends."""
        host_call = root.host_call
        outcome: Ok | Cancel = Cancel(STOPPED)
        self.runtime.host_calls.add(host_call.job)
        if listener := NEXT_CALLS_LISTENER.get():
            host_call.listeners.append(listener)
        NEXT_CALLS_LISTENER.set(None)  # a tool may start a run of its own
        try:
            with host_call.job.running():
                try:
                    outcome = await call()
                    if self.checkpointer.is_durable:
                        self.delegator.records.leave_sandboxes()
                    else:
                        self._keep_paused_agents(root)
                finally:
                    await self.delegator.records.close_paused_agents()
                    await self._save(ends_run=ends_run)
        finally:
            self.runtime.host_calls.remove(host_call.job)
        if host_call.error:
            raise host_call.error
        # A call that was stopped has unwound past the place that attaches the trace.
        trace = next(iter(root.node.children), None)
        if outcome.ok:
            return replace(outcome, trace=trace)
        return replace(outcome, trace=trace, reason=with_cut_off_calls(outcome.reason, trace))

    async def start_conversation(
        self,
        target: Target,
        root: Scope,
        *,
        stored_id: str | None = None,
        admit: Admission = admit_new_agent,
        idle_timeout: float | None = None,
        attachments: Attachments = NO_ATTACHMENTS,
        messages: object = None,
    ) -> Mailbox:
        """Start the run's one conversation, or restore it. The run ends when the conversation does.

        `messages` is a history that the host gave it to begin from. It may raise `CancelCall`.
        """
        started: list[Mailbox] = []
        self.services.mounts.update(attachments.mounts)  # restoring it needs them
        try:
            if stored_id:
                await self.checkpointer.refresh(self.delegator.budgets.share_all([target]))
            mailbox = await self.delegator.start(
                target,
                root,
                idle_timeout,
                stored_id=stored_id,
                admit=admit,
                after_close=self._end,
                attachments=attachments,
            )
            started.append(mailbox)
            if messages is not None:
                await conversation_in(mailbox).begin_from(messages)
            self.checkpointer.record_conversation(conversation_in(mailbox))
            await self.checkpointer.save()
            self.runtime.check_open()  # if it closed in the meantime, it missed this conversation
        except BaseException:
            await self.checkpointer.release()
            await abort_all(started)
            raise
        return mailbox

    def _keep_paused_agents(self, root: Scope) -> None:
        """Keep each root agent that has paused in memory, where `resume` finds it."""
        agents, kept = self.delegator.records.paused_agents, self.runtime.paused_runs
        while agents:
            id, (agent, target, release) = agents.popitem()

            async def forget(id: str = id) -> None:
                kept.pop(id, None)

            turns = (node for node in root.node.walk() if node.details.get("conversation") == id)
            mailbox = self.delegator.keep(agent, target, release, root, after_close=forget)
            kept[id] = PausedRun(self, mailbox, next((turn.usage for turn in turns), NO_USAGE))

    async def _end(self) -> None:
        try:
            await self._save(ends_run=True)
        except StoreError as error:  # nobody is waiting, and each turn has raised its own error
            logger.warning("%s", error)

    async def _save(self, *, ends_run: bool) -> None:
        with anyio.CancelScope(shield=True):
            await (self.checkpointer.release(save=True) if ends_run else self.checkpointer.save())


class PausedRun(NamedTuple):
    run: Run
    mailbox: Mailbox
    usage: Usage


def conversation_in(mailbox: Mailbox) -> Conversation:
    """Return the agent of a mailbox that a run has started, which is always in this process."""
    assert isinstance(mailbox.agent, Conversation)
    return mailbox.agent
