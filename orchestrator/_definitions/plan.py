"""An agent's definition once it has been read, checked and layered with its settings."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator._definitions.agent import Agent, AgentLike, ContextSource
from orchestrator._definitions.budget import Budget
from orchestrator._definitions.config import Config
from orchestrator._definitions.contracts import Contract, Narrowing
from orchestrator._definitions.errors import ConfigError
from orchestrator._definitions.placement import Arguments, Placement, needs_temporal
from orchestrator._definitions.schema import Schema
from orchestrator._definitions.settings import did_you_mean
from orchestrator._definitions.tools import Tool


@dataclass(eq=False)
class Plan:
    agent: AgentLike
    name: str
    instruction: str
    config: Config
    own_settings: set[str]
    """The fields of `config` that the agent set itself."""
    tools: list[Tool]
    returns: Schema | None
    budgets: list[Budget]
    replan: Callable[[Agent], "Plan"] | None
    """For a class whose instances may define more than the class does."""
    sites: dict[str, "Site"] = field(default_factory=dict)
    delegates: bool = True
    """Whether `AgentTool` exists for it."""
    memo: dict[object, Any] = field(default_factory=dict, init=False)
    """For what the runtime works out from this plan."""

    @property
    def uses_model(self) -> bool:
        return not hasattr(self.agent, "handle")

    def targets(self) -> dict[str, "Target"]:
        """The contracts that it may call, by their names as native tools."""
        return {
            f"{site.name}_{name}": Target(site, contract)
            for site in self.sites.values()
            for name, contract in site.contracts.items()
        }

    def reachable(self) -> list["Plan"]:
        """This plan, and all below it that run in the same process."""
        found = [self]
        for caller in found:
            local = (site.plan for site in caller.sites.values() if not site.placement)
            found += dict.fromkeys(plan for plan in local if plan not in found)
        return found

    def check_local(self) -> None:
        for plan in self.reachable():
            for site in plan.sites.values():
                if site.placement:
                    raise needs_temporal(site.name)

    def alone(self) -> "Plan":
        """This plan with nothing that leads to another agent or to a person."""
        tools = [tool for tool in self.tools if not tool.asks_a_person]
        return replace(self, tools=tools, sites={}, delegates=False)

    def narrowed(self, delegations: Narrowing) -> "Plan":
        """This plan with only the named agents and contracts left to delegate to."""
        if delegations is True:
            return self
        wanted = {delegations} if isinstance(delegations, str) else set(delegations or ())
        known, sites = set(self.sites), {}
        for site in self.sites.values():
            spellings = {c: {c, f"{site.name}.{c}", f"{site.name}_{c}"} for c in site.contracts}
            known.update(*spellings.values())
            kept = {c: site.contracts[c] for c in site.contracts if spellings[c] & wanted}
            if site.name in wanted:
                sites[site.name] = site
            elif kept:
                sites[site.name] = replace(site, contracts=kept, open=False)
        for name in sorted(wanted - known):
            raise ConfigError(
                f"delegations= names '{name}', which {self.name} does not list."
                f"{did_you_mean(name, known)} Choose from: {', '.join(sorted(known)) or 'nothing'}."
            )
        return replace(self, sites=sites)


@dataclass(eq=False)
class Site:
    """A sub-agent, as one caller may use it."""

    name: str
    plan: Plan
    contracts: dict[str, Contract]
    open: bool = True
    """Whether it takes free-text tasks and can be long-lived."""
    budget: Budget | None = None
    context: ContextSource | None = None
    placement: Placement | None = None
    """If a worker runs it. Its plan then has no sites: they are the worker's business."""


@dataclass(frozen=True)
class Target:
    """Whom a call is to: an agent, or one of its contracts."""

    site: Site
    contract: Contract | None = None
    delegations: Narrowing = True
    budgets: tuple[Budget, ...] = ()
    """With `delegations`, the host's own terms for the calls that the agent makes."""
    alone: bool = False

    @property
    def name(self) -> str:
        return f"{self.site.name}.{self.contract.name}" if self.contract else self.site.name

    def prepare(self, task: Any) -> Any:
        """For a contract, check the task as its arguments. A mismatch is a `TypeError`."""
        return self.bind([task], {}) if self.contract else task

    def bind(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        assert self.contract
        arguments = Arguments(self.contract.inputs.bind(self.name, args, kwargs))
        arguments.written = args, kwargs
        return arguments
