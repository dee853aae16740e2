"""Reads an agent and all that it can reach, so that mistakes surface before any model call."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator._definitions.agent import Agent, AgentLike, CallSite
from orchestrator._definitions.budget import Budget
from orchestrator._definitions.config import Config
from orchestrator._definitions.context import Context
from orchestrator._definitions.contracts import BoundContract, Contract, Narrowing, contracts_of
from orchestrator._definitions.errors import ConfigError
from orchestrator._definitions.placement import Placement, place
from orchestrator._definitions.plan import Plan, Site, Target
from orchestrator._definitions.schema import schema_of
from orchestrator._definitions.settings import did_you_mean, given
from orchestrator._definitions.tools import tool_from
from sandbox._host.signature import check_name, signature_of

_RESERVED = ("AgentTool", "finish")
_NATIVE_RESERVED = ("run_code", "final_result")
_DEFINITION = ("tools", "agents", "returns", "budget", "config")


def plan_root(
    subject: AgentLike | BoundContract,
    base: Config,
    settings: dict[str, Any],
    delegations: Narrowing,
    queue: str | None = None,
) -> Target:
    """Plan what the host starts, here or on a queue. `settings` are the start's keywords."""
    agent, contract = (
        (subject.agent, subject.contract) if isinstance(subject, BoundContract) else (subject, None)
    )
    from_environment = {"model": name} if (name := os.environ.get("ORCHESTRATOR_MODEL")) else {}
    planner = _Planner(from_environment | given(base))
    site = None if queue is None else CallSite(agent=agent, queue=queue)
    plan = planner.plan(agent, settings, site, None)
    placement = None if queue is None else planner.place(plan, queue, settings)
    return Target(Site(plan.name, plan, {}, placement=placement), contract, delegations)


class _Planner:
    def __init__(self, base: dict[str, Any]) -> None:
        self._base = base
        self._plans: dict[tuple[int, ...], Plan] = {}

    def plan(
        self, agent: Any, keywords: dict[str, Any], site: CallSite | None, caller: Config | None
    ) -> Plan:
        kind = class_of(agent)
        own = given(_read(agent, "config", Config) or Config())
        config = _layered(self._base | own | keywords, site, caller)
        key = (id(agent), id(site), id(config.model), bool(keywords))
        if key in self._plans:
            return self._plans[key]

        def replan(instance: Agent) -> Plan:
            return _Planner(self._base).plan(instance, keywords, site, caller)

        returns, budget = _read(agent, "returns", object), _read(agent, "budget", Budget)
        plan = self._plans[key] = Plan(
            agent=agent,
            name=kind.__name__,
            instruction=_instruction(kind),
            config=config,
            own_settings=set(own),
            tools=[tool_from(entry) for entry in _read(agent, "tools", Sequence) or ()],
            returns=None if returns is None else schema_of(returns, f"{kind.__name__}.returns"),
            budgets=[budget] if budget else [],
            replan=replan if agent is kind and _defines_late(kind) else None,
        )
        if site and site.queue is not None:
            _check_contracts(kind)
            return plan
        sites = [self._site(entry, config) for entry in _read(agent, "agents", Sequence) or ()]
        _check_names(plan, sites)
        plan.sites = {site.name: site for site in sites}
        _check_methods(plan, kind)
        _check_imports(plan)
        return plan

    def place(self, plan: Plan, queue: str, keywords: dict[str, Any]) -> Placement:
        model = plan.config.model
        inherited = isinstance(model, str) and "model" not in plan.own_settings
        return place(
            plan.name, queue, self._base, ({"model": model} if inherited else {}) | keywords
        )

    def _site(self, entry: Any, caller: Config) -> Site:
        if isinstance(entry, BoundContract):
            name = class_of(entry.agent).__name__
            raise ConfigError(
                f"`agents` lists agents: write delegate_to({name}, only=['{entry.contract.name}'])"
            )
        if not isinstance(entry, CallSite):
            plan = self.plan(entry, {}, None, caller)
            return Site(plan.name, plan, contracts_of(class_of(entry)))
        plan = self.plan(entry.agent, {}, entry, caller)
        backend: dict[str, Any] = {} if entry.model is None else {"model": entry.model}
        if backend or entry.model_settings:
            backend["model_settings"] = plan.config.model_settings
        return Site(
            name=entry.alias or plan.name,
            plan=plan,
            contracts=_chosen(contracts_of(class_of(entry.agent)), entry, plan.name),
            open=entry.only is None and entry.exclude is None,
            budget=entry.budget,
            context=entry.context,
            placement=None if entry.queue is None else self.place(plan, entry.queue, backend),
        )


def class_of(agent: Any) -> type[Agent]:
    kind = agent if isinstance(agent, type) else type(agent)
    if kind is CallSite:
        raise ConfigError(
            "delegate_to(...) belongs in an agent's `agents`. Here, give the agent itself, and "
            "pass model=, budget= or context= as keywords."
        )
    if not issubclass(kind, Agent):
        raise ConfigError(f"{agent!r} is not an agent: give a subclass of Agent, or an instance")
    return kind


def _read(agent: Any, name: str, expected: Any) -> Any:
    value = getattr(agent, name)
    if value is None or isinstance(value, property):
        return None
    if not isinstance(value, expected) or (expected is Sequence and isinstance(value, str)):
        wanted = "a list" if expected is Sequence else f"a {expected.__name__}(...)"
        raise ConfigError(f"{class_of(agent).__name__}.{name} must be {wanted}, not {value!r}")
    return value


def _defines_late(kind: type[Agent]) -> bool:
    has_init = inspect.getattr_static(kind, "__init__") is not object.__init__
    return has_init or any(isinstance(getattr(kind, name), property) for name in _DEFINITION)


def _instruction(kind: type[Agent]) -> str:
    for base in kind.__mro__:
        if base is not Agent and issubclass(base, Agent) and (base.__doc__ or "").strip():
            return inspect.cleandoc(base.__doc__ or "")
    raise ConfigError(f"{kind.__name__} needs a docstring: that is the agent's instruction")


def _layered(settings: dict[str, Any], site: CallSite | None, caller: Config | None) -> Config:
    own = settings.get("model_settings") or {}
    if site and site.model is not None:
        # The old settings were written for the old model, and may mean nothing to the new one.
        settings |= {"model": site.model, "model_settings": site.model_settings}
        return Config(**settings)
    if settings.get("model") is None and caller:
        settings["model"] = caller.model
    if site and site.model_settings:
        settings["model_settings"] = {**own, **site.model_settings}
    return Config(**settings)


def _chosen(contracts: dict[str, Contract], site: CallSite, agent: str) -> dict[str, Contract]:
    only, exclude = ([n] if isinstance(n, str) else n for n in (site.only, site.exclude))
    for name in (*(only or ()), *(exclude or ())):
        if name not in contracts:
            raise ConfigError(
                f"delegate_to({agent}) names '{name}', which is not one of its contracts."
                f"{did_you_mean(name, contracts)} It has: {', '.join(contracts) or 'none'}."
            )
    return {
        name: contract
        for name, contract in contracts.items()
        if (only is None or name in only) and name not in (exclude or ())
    }


def _check_names(plan: Plan, sites: list[Site]) -> None:
    fix = "Rename it, or give a sub-agent another name with delegate_to(..., alias=...)."
    owners = [(tool.name, "a tool") for tool in plan.tools]
    owners += [(site.name, "a sub-agent") for site in sites]
    native = [(f"{site.name}_{name}", "a contract") for site in sites for name in site.contracts]
    helper = ["help"] if plan.config.tool_docs == "on_demand" else []
    for names, reserved in ((owners, (*_RESERVED, *helper)), (native, _NATIVE_RESERVED)):
        taken = dict.fromkeys(reserved, "a built-in")
        for name, owner in names:
            if name in taken:
                raise ConfigError(
                    f"in {plan.name}, '{name}' names {taken[name]} and {owner}. {fix}"
                )
            taken[name] = owner
    try:
        for name in _written_names(plan, sites):
            check_name(name, plan.config.language or "python")
    except ValueError as error:
        raise ConfigError(f"in {plan.name}, {error}. {fix}") from None


def _written_names(plan: Plan, sites: list[Site]) -> Iterable[str]:
    for tool in plan.tools:
        yield tool.name
        for function in tool.functions:
            yield from function.name.split(".")
    for site in sites:
        yield site.name
        yield from site.contracts


def _check_imports(plan: Plan) -> None:
    for name in plan.config.allow_imports:
        package = name.partition(".")[0]
        if not package or (package not in sys.modules and not importlib.util.find_spec(package)):
            raise ConfigError(
                f"{plan.name}'s allow_imports names '{name}': install it, or take it off the list"
            )


def _check_contracts(kind: type[Agent]) -> None:
    for contract in contracts_of(kind).values():
        _ = contract.inputs, contract.returns


def _check_methods(plan: Plan, kind: type[Agent]) -> None:
    _check_contracts(kind)
    if not plan.replan:
        for contract in contracts_of(kind).values():
            plan.narrowed(contract.delegations)
    if plan.agent is kind and plan.replan:
        try:
            inspect.signature(kind).bind()
        except TypeError as error:
            raise ConfigError(
                f"{plan.name}() cannot be made ({error}): list an instance in place of the class"
            ) from None
    for method, argument in (("handle", "task"), ("guard", "code")):
        try:
            if function := getattr(plan.agent, method, None):
                needs_self = plan.agent is kind and inspect.isfunction(
                    inspect.getattr_static(kind, method)
                )
                signature = signature_of(function, Context, method=needs_self)
                inspect.Signature(signature.parameters).bind(argument)
        except TypeError as error:
            raise ConfigError(
                f"{plan.name}.{method} must take (self, {argument}): {error}"
            ) from None
