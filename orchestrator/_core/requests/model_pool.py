"""An orchestrator's models, and the check that a tree of agents has all the ones it needs."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from orchestrator._limits.request_slots import RequestSlots
from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.budget import Budget
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.reading.pydantic_ai_agents import CHOSEN_BY_CAPABILITY

if TYPE_CHECKING:
    from pydantic_ai.models import Model

    from orchestrator._core.requests.model_requests import MeteredModel


class ModelPool:
    def __init__(self, slots: RequestSlots) -> None:
        self._slots = slots
        self._named: dict[str, MeteredModel] = {}
        self._ready: weakref.WeakKeyDictionary[AgentSpec, MeteredModel] = (
            weakref.WeakKeyDictionary()
        )

    def model_for(self, spec: AgentSpec) -> "MeteredModel":
        """Return an agent's model. Raise `ConfigError` if it, or any agent below it, has none."""
        if spec not in self._ready:
            for reachable in spec.reachable():
                if _has_known_model(reachable) and reachable not in self._ready:
                    self._connect(reachable)
            self._ready[spec] = self._connect(spec)
        return self._ready[spec]

    def metered(self, model: "str | Model") -> "MeteredModel":
        # This loads pydantic-ai, which takes over a second, and scripts have no use for it.
        from orchestrator._core.requests.model_requests import MeteredModel

        return MeteredModel(model, self._slots)

    def check_prices(
        self, root: AgentSpec, budgets: list[Budget | None], *, scripts_only: bool = False
    ) -> None:
        """Refuse a `max_cost` over a model with no price. `budgets` are those above `root`.

        This also loads the models, which takes a second that no snippet's deadline should pay for.
        A missing model is no error yet, because a script may never call the agent that lacks it.
        """
        waiting = list(_below(root, budgets)) if scripts_only else [(root, budgets)]
        seen = set()
        for spec, above in waiting:
            capped = any(budget and budget.max_cost is not None for budget in above)
            inline = any(budget and budget.rates for budget in above)
            if (spec, capped, inline) in seen:
                continue
            seen.add((spec, capped, inline))
            model = self._connect_if_possible(spec)
            if model and capped and not inline:
                model.require_prices(spec.name)
            waiting += _below(spec, above)

    async def close(self) -> None:
        while self._named:
            await self._named.popitem()[1].client.close()

    def _connect_if_possible(self, spec: AgentSpec) -> "MeteredModel | None":
        try:
            return self._connect(spec) if _has_known_model(spec) else None
        except ConfigError:
            return None

    def _connect(self, spec: AgentSpec) -> "MeteredModel":
        model = spec.config.model
        if model is None:
            raise ConfigError(
                f'{spec.name} has no model: pass Config(model="provider:name"), or set the '
                "environment variable ORCHESTRATOR_MODEL"
            )
        if isinstance(model, str) and model not in self._named:
            self._named[model] = self.metered(model)
        metered = self._named[model] if isinstance(model, str) else self.metered(model)
        if spec.config.native_tools:
            metered.require_native_tools(spec.config.native_tools, spec.name)
        return metered


def _has_known_model(spec: AgentSpec) -> bool:
    """A model that is chosen as the agent runs has its price checked at its first request."""
    return spec.uses_model and spec.config.model != CHOSEN_BY_CAPABILITY


def _below(
    spec: AgentSpec, above: list[Budget | None]
) -> Iterator[tuple[AgentSpec, list[Budget | None]]]:
    """Yield each way to call a sub-agent, with the budgets that are then above it."""
    for sub_agent in spec.sub_agents.values():
        if sub_agent.placement:  # the process that runs it checks it
            continue
        routes = [contract.budget for contract in sub_agent.contracts.values()]
        for contract_budget in [*routes, None] if sub_agent.takes_free_text else routes:
            yield sub_agent.spec, [*above, *spec.budgets, sub_agent.budget, contract_budget]
