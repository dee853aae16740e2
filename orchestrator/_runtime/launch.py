"""The host as a call site."""

import secrets
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, cast

from orchestrator._definitions.agent import AgentLike
from orchestrator._definitions.budget import Budget, RateLimit
from orchestrator._definitions.config import Config
from orchestrator._definitions.contracts import BoundContract, Narrowing
from orchestrator._definitions.errors import ConfigError
from orchestrator._definitions.media import is_media, parts_of
from orchestrator._definitions.plan import Target
from orchestrator._definitions.planner import plan_root
from orchestrator._definitions.saved import Terms, portable
from orchestrator._definitions.settings import given
from orchestrator._delegating.accounts import Accounts
from orchestrator._delegating.caller import Caller
from orchestrator._delegating.frame import Frame
from orchestrator._delegating.jobs import end_all
from orchestrator._delegating.ledger import Ledger
from orchestrator._delegating.protocols import Script, Standing
from orchestrator._delegating.rates import Gate
from orchestrator._delegating.resident import Resident
from orchestrator._runtime.conversation import Conversation, start
from orchestrator._runtime.engine import Engine
from sandbox._host.request import plain_inputs
from sandbox._wire.values import plain

Subject: TypeAlias = AgentLike | BoundContract


class _Options(Config, title="A start"):
    context: Mapping[str, Any] | None = None
    budget: Budget | None = None
    rate_limit: RateLimit | None = None
    delegations: Narrowing = True


class Launch:
    """One `execute`, `eval`, `start`, `resume`, `parallel` or `pipeline`, with its keywords."""

    def __init__(
        self,
        engine: Engine,
        base: Config,
        keywords: dict[str, Any],
        *,
        one_call: bool = False,
        account: str | None = None,
    ) -> None:
        """`account` is given when the run has begun elsewhere, and may have spent there."""
        engine.check_open()
        self.options = options = _Options(**keywords)
        self._engine = engine
        self._base = base
        chosen = given(options)
        self._settings = {k: v for k, v in chosen.items() if k in Config.model_fields}
        self._targets: dict[object, Target] = {}
        self._for_root: tuple[Budget, ...] = ()
        budget = options.budget
        if one_call and budget and budget.max_calls is not None:
            # The host makes one call, so the calls worth counting are those that the root makes.
            self._for_root = (Budget(max_calls=budget.max_calls, on_exceeded=budget.on_exceeded),)
            budget = budget.model_copy(update={"max_calls": None})
        self._gate = Gate(engine.counters, options.rate_limit)
        self.terms = Terms(portable(chosen), account or secrets.token_hex(12), one_call)
        self.services = engine.services(engine.store.journal(self.terms) if engine.store else None)
        self.caller = Caller(
            partial(start, self.services),
            Standing(dict(options.context or {})),
            Accounts([budget] if budget else [], "this run", self.terms.account),
            engine.chats,
        )

    def root(self, *ledgers: Ledger, call: str = "") -> Frame:
        return self._engine.root(self._gate, self.services, *ledgers, call=call)

    async def link(
        self, target: Target, id: str | None = None, root: Frame | None = None
    ) -> Resident:
        """Begin a conversation, or take one up from the store. It may raise `Refusal`."""
        root, journal = root or self.root(), self.services.journal
        if not journal:
            return await self.caller.link(target, root, None)
        async with AsyncExitStack() as undo:
            undo.push_async_callback(journal.release)
            if id:
                await root.refresh(self.caller.accounts.shared([target]))
            resident = await self.caller.link(target, root, None, id)
            undo.push_async_callback(end_all, [resident])
            cast(Conversation, resident.callee).keep()
            await journal.save()
            undo.pop_all()
        return resident

    def elsewhere(self, subject: Subject, queue: str) -> Target:
        """Read an agent that a worker is to run."""
        return plan_root(subject, self._base, self._settings, self.options.delegations, queue)

    def target(self, subject: Subject, *, scripts_only: bool = False) -> Target:
        """Read and check the definitions of an agent and all below it."""
        key = (
            (id(subject.agent), subject.contract)
            if isinstance(subject, BoundContract)
            else id(subject)
        )
        if key not in self._targets:
            target = plan_root(subject, self._base, self._settings, self.options.delegations)
            plan, models = target.site.plan, self._engine.models
            budgets = [self.options.budget, target.contract.budget if target.contract else None]
            models.check_prices(plan, budgets, scripts_only=scripts_only)
            self._targets[key] = replace(target, budgets=self._for_root)
        return self._targets[key]


def task_for(target: Target, task: Any) -> Any:
    """A copy of the host's task, checked."""
    try:
        if target.contract:
            named = isinstance(task, dict)
            return target.prepare(
                {k: _copied(v) for k, v in task.items()} if named else _copied(task)
            )
        # Host code may be handed any object. Only what a model has to read must be plain.
        return _copied(task) if target.site.plan.uses_model else task
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the task for {target.name} cannot be used: {error}") from None


def _copied(task: Any) -> Any:
    """Plain data, but for media, which may be the whole of it or an item."""
    if parts := parts_of(task):
        return task if is_media(task) else [p if is_media(p) else plain(p) for p in parts]
    return plain(task)


def script_for(code: str, inputs: Mapping[str, Any] | None) -> Script:
    if not isinstance(code, str):
        raise ConfigError(f"a script must be text, not {type(code).__name__}")
    try:
        return Script(code, dict(plain_inputs(inputs or {})))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the inputs cannot be used: {error}") from None
