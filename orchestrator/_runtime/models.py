"""An orchestrator's models, and the check that a tree of agents has all the ones it needs."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from orchestrator._definitions.budget import Budget
from orchestrator._definitions.errors import ConfigError
from orchestrator._definitions.plan import Plan

if TYPE_CHECKING:
    from orchestrator._runtime.backend import Backend


class Models:
    def __init__(self) -> None:
        self._named: dict[str, Backend] = {}
        self._ready: weakref.WeakKeyDictionary[Plan, Backend] = weakref.WeakKeyDictionary()

    def backend(self, plan: Plan) -> "Backend":
        """The agent's model, once it and all the agents that it can reach are known to have one."""
        if plan not in self._ready:
            for reachable in plan.reachable():
                if reachable.uses_model and reachable not in self._ready:
                    self._connect(reachable)
            self._ready[plan] = self._connect(plan)
        return self._ready[plan]

    def check_prices(
        self, root: Plan, budgets: list[Budget | None], *, scripts_only: bool = False
    ) -> None:
        """Refuse a `max_cost` over a model with no price. `budgets` are those above `root`.

        This also loads the models, which takes a second that no snippet's deadline should pay for.
        A missing one is left for `backend`: a script may never call the agent that lacks it.
        """
        waiting = list(_below(root, budgets)) if scripts_only else [(root, budgets)]
        seen = set()
        for plan, above in waiting:
            capped = any(budget and budget.max_cost is not None for budget in above)
            inline = any(budget and budget.rates for budget in above)
            if (plan, capped, inline) in seen:
                continue
            seen.add((plan, capped, inline))
            backend = self._connect_if_possible(plan)
            if backend and capped and not inline:
                backend.require_price(plan.name)
            waiting += _below(plan, above)

    async def close(self) -> None:
        while self._named:
            await self._named.popitem()[1].close()

    def _connect_if_possible(self, plan: Plan) -> "Backend | None":
        try:
            return self._connect(plan) if plan.uses_model else None
        except ConfigError:
            return None

    def _connect(self, plan: Plan) -> "Backend":
        model = plan.config.model
        if model is None:
            raise ConfigError(
                f'{plan.name} has no model: pass Config(model="provider:name"), or set the '
                "environment variable ORCHESTRATOR_MODEL"
            )
        # Imported late: pydantic-ai takes over a second to load, and scripts have no use for it.
        from orchestrator._runtime.backend import Backend

        if not isinstance(model, str):
            return Backend(model)
        if model not in self._named:
            self._named[model] = Backend(model)
        return self._named[model]


def _below(plan: Plan, above: list[Budget | None]) -> Iterator[tuple[Plan, list[Budget | None]]]:
    """Each way to call a sub-agent, with the budgets that are then above it."""
    for site in plan.sites.values():
        if site.placement:  # its worker checks it
            continue
        routes = [contract.budget for contract in site.contracts.values()]
        for contract_budget in [*routes, None] if site.open else routes:
            yield site.plan, [*above, *plan.budgets, site.budget, contract_budget]
