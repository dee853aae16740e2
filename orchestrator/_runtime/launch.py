"""The host as a call site."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from orchestrator._definitions.agent import AgentLike
from orchestrator._definitions.budget import Budget, RateLimit
from orchestrator._definitions.config import Config
from orchestrator._definitions.contracts import BoundContract, Narrowing
from orchestrator._definitions.errors import ConfigError
from orchestrator._definitions.media import is_media, parts_of
from orchestrator._definitions.plan import Target
from orchestrator._definitions.planner import plan_root
from orchestrator._definitions.settings import given
from orchestrator._delegating.accounts import Accounts
from orchestrator._delegating.caller import Caller
from orchestrator._delegating.protocols import Script, Standing
from orchestrator._delegating.rates import Gate
from orchestrator._runtime.conversation import Conversation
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
    """One `execute`, `eval`, `start`, `parallel` or `pipeline`, with its keywords."""

    def __init__(
        self, engine: Engine, base: Config, keywords: dict[str, Any], *, one_call: bool = False
    ) -> None:
        engine.check_open()
        options = _Options(**keywords)
        self._engine = engine
        self._base = base
        self._options = options
        self._settings = {k: v for k, v in given(options).items() if k in Config.model_fields}
        self._targets: dict[object, Target] = {}
        self._for_root: tuple[Budget, ...] = ()
        budget = options.budget
        if one_call and budget and budget.max_calls is not None:
            # The host makes one call, so the calls worth counting are those that the root makes.
            self._for_root = (Budget(max_calls=budget.max_calls, on_exceeded=budget.on_exceeded),)
            budget = budget.model_copy(update={"max_calls": None})
        self.gate = Gate(engine.counters, options.rate_limit)
        self.caller = Caller(
            partial(Conversation, engine.models, engine.servers),
            Standing(dict(options.context or {})),
            Accounts([budget] if budget else [], "this run"),
            engine.chats,
        )

    def target(self, subject: Subject, *, scripts_only: bool = False) -> Target:
        """Read and check the definitions of an agent and all below it."""
        key = (
            (id(subject.agent), subject.contract)
            if isinstance(subject, BoundContract)
            else id(subject)
        )
        if key not in self._targets:
            target = plan_root(subject, self._base, self._settings, self._options.delegations)
            plan, models = target.site.plan, self._engine.models
            budgets = [self._options.budget, target.contract.budget if target.contract else None]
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
