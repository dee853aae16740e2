"""Reads an agent and all that it can reach, so that mistakes surface before any model call."""

import importlib.util
import inspect
import os
import sys
import types
import typing
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from orchestrator._records.errors import ConfigError, require_extra
from orchestrator._spec.declarations.agent import Agent, AgentOrContract, CallSite, listed_tool
from orchestrator._spec.declarations.budget import Budget
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.declarations.contracts import (
    BoundContract,
    Contract,
    Narrowing,
    contracts_of,
)
from orchestrator._spec.declarations.marks import check_only
from orchestrator._spec.reading.agent_spec import AgentSpec, Placement, SubAgentSpec, Target, place
from orchestrator._spec.reading.names import check_names
from orchestrator._spec.reading.own_methods import check_methods, has_instructions
from orchestrator._spec.reading.pydantic_ai_agents import as_agent
from orchestrator._spec.settings import did_you_mean, given_fields
from orchestrator._spec.validation.schema import Schema, schema_of
from sandbox.embedding import marks_of, without_marks

_DEFINITION = ("tools", "agents", "returns", "budget", "config")


def read_root(
    subject: AgentOrContract,
    base: Config,
    settings: dict[str, Any],
    delegations: Narrowing,
    queue: str | None = None,
) -> Target:
    """Read the agent that the host starts, here or on a queue.

    `base` holds the orchestrator's settings, and `settings` those among the start's keywords.
    """
    agent, contract = (
        (subject.agent, subject.contract) if isinstance(subject, BoundContract) else (subject, None)
    )
    from_environment = {"model": name} if (name := os.environ.get("ORCHESTRATOR_MODEL")) else {}
    reader = _Reader(from_environment | given_fields(base))
    site = None if queue is None else CallSite(agent=agent, queue=queue)
    spec = reader.read(agent, settings, site, None)
    placement = None if queue is None else reader.place(spec, queue, settings)
    return Target(SubAgentSpec(spec.name, spec, {}, placement=placement), contract, delegations)


class _Reader:
    def __init__(self, base: dict[str, Any]) -> None:
        self._base = base
        self._specs: dict[tuple[int, ...], AgentSpec] = {}

    def read(
        self, agent: Any, keywords: dict[str, Any], site: CallSite | None, caller: Config | None
    ) -> AgentSpec:
        kind = class_of(agent)
        own = given_fields(_attribute(agent, "config", Config) or Config())
        config = _layered(self._base | own | keywords, site, caller)
        key = (id(agent), id(site), id(config.model), bool(keywords))
        if key in self._specs:
            return self._specs[key]

        def read_instance(instance: Agent) -> AgentSpec:
            return _Reader(self._base).read(instance, keywords, site, caller)

        returns, budget = _attribute(agent, "returns", object), _attribute(agent, "budget", Budget)
        spec = self._specs[key] = AgentSpec(
            agent=agent,
            name=kind.__name__,
            instruction=_instruction(agent),
            config=config,
            own_settings=set(own),
            tools=[listed_tool(entry) for entry in _attribute(agent, "tools", Sequence) or ()],
            returns=None if returns is None else _result_schema(returns, kind),
            budgets=[budget] if budget else [],
            read_instance=read_instance if agent is kind and _instances_may_differ(kind) else None,
        )
        if not spec.read_instance:
            _check_misplaced_settings(spec, own)
        if site and site.queue is not None:
            _check_contracts(kind)
            return spec
        sub_agents = [
            self._marked_sub_agent(entry, config)
            for entry in _attribute(agent, "agents", Sequence) or ()
        ]
        check_names(spec, sub_agents)
        spec.sub_agents = {each.name: each for each in sub_agents}
        _check_methods(spec, kind)
        _check_imports(spec)
        return spec

    def place(
        self, spec: AgentSpec, queue: str, keywords: dict[str, Any], caller: Config | None = None
    ) -> Placement:
        model = spec.config.model
        inherited = isinstance(model, str) and "model" not in spec.own_settings
        dataframes = spec.config.dataframes or bool(caller and caller.dataframes)
        return place(
            spec.name,
            queue,
            self._base,
            ({"model": model} if inherited else {}) | keywords,
            dataframes,
        )

    def _marked_sub_agent(self, entry: Any, caller: Config) -> SubAgentSpec:
        sub_agent = self._sub_agent(as_agent(without_marks(entry)), caller)
        sub_agent.marks = marks_of(entry)
        check_only(sub_agent.name, sub_agent.marks, sub_agent.contracts)
        for marks in (sub_agent.marks, *(each.marks for each in sub_agent.contracts.values())):
            for name in marks.keys() - {"approval"}:
                written = "tool" if name == "options" else name
                raise ConfigError(f"{written}() is for tools, and {sub_agent.name} is an agent")
        return sub_agent

    def _sub_agent(self, entry: Any, caller: Config) -> SubAgentSpec:
        if isinstance(entry, BoundContract):
            name = class_of(entry.agent).__name__
            raise ConfigError(
                f"`agents` lists agents: write delegate_to({name}, only=['{entry.contract.name}'])"
            )
        if not isinstance(entry, CallSite):
            spec = self.read(entry, {}, None, caller)
            return SubAgentSpec(spec.name, spec, contracts_of(class_of(entry)))
        agent = as_agent(entry.agent)
        spec = self.read(agent, {}, entry, caller)
        model: dict[str, Any] = {} if entry.model is None else {"model": entry.model}
        if model or entry.model_settings:
            model["model_settings"] = spec.config.model_settings
        return SubAgentSpec(
            name=entry.alias or spec.name,
            spec=spec,
            contracts=_chosen(contracts_of(class_of(agent)), entry, spec.name),
            takes_free_text=entry.only is None and entry.exclude is None,
            budget=entry.budget,
            context=entry.context,
            placement=None if entry.queue is None else self.place(spec, entry.queue, model, caller),
        )


def class_of(agent: Any) -> type[Agent]:
    kind = agent if isinstance(agent, type) else type(agent)
    if kind is CallSite:
        raise ConfigError(
            "delegate_to(...) belongs in an agent's `agents`. Here, give the agent itself, and "
            "pass model=, budget= or context= as keywords."
        )
    if marks_of(agent):
        raise ConfigError(
            f"a mark belongs on a whole entry of `tools` or `agents`, as in "
            f"needs_approval(delegate_to(...)), and {agent!r} has one here"
        )
    if not issubclass(kind, Agent):
        raise ConfigError(f"{agent!r} is not an agent: give a subclass of Agent, or an instance")
    return kind


def _attribute(agent: Any, name: str, expected: Any) -> Any:
    value = getattr(agent, name)
    if value is None or isinstance(value, property):
        return None
    if not isinstance(value, expected) or (expected is Sequence and isinstance(value, str)):
        wanted = "a list" if expected is Sequence else f"a {expected.__name__}(...)"
        raise ConfigError(f"{class_of(agent).__name__}.{name} must be {wanted}, not {value!r}")
    return value


def _result_schema(returns: Any, kind: type[Agent]) -> Schema:
    where = f"{kind.__name__}.returns"
    if isinstance(returns, str) or typing.get_origin(returns):  # as in Agent[list["Quote"]]
        holder = types.SimpleNamespace(__annotations__={"returns": returns})
        names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        with suppress(NameError, SyntaxError):  # `schema_of` says what is wrong
            returns = typing.get_type_hints(holder, names, include_extras=True)["returns"]
    return schema_of(returns, where)


def _instances_may_differ(kind: type[Agent]) -> bool:
    has_init = inspect.getattr_static(kind, "__init__") is not object.__init__
    return has_init or any(isinstance(getattr(kind, name), property) for name in _DEFINITION)


def _instruction(agent: Any) -> str:
    kind = class_of(agent)
    for base in kind.__mro__:
        if base is not Agent and issubclass(base, Agent) and (base.__doc__ or "").strip():
            return inspect.cleandoc(base.__doc__ or "")
    if has_instructions(agent):
        return ""
    raise ConfigError(
        f"{kind.__name__} needs a docstring, or `instructions`: that is what its model is told"
    )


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


def _check_misplaced_settings(spec: AgentSpec, own: dict[str, Any]) -> None:
    """Refuse a setting that is written as an attribute of the class, where it has no effect."""
    has_met_config = False
    # An agent with a `handle` may well have a `model` of its own.
    for base in class_of(spec.agent).__mro__ if spec.uses_model else ():
        has_met_config = has_met_config or "config" in vars(base)
        for name in vars(base).keys() & Config.model_fields.keys():
            value = vars(base)[name]
            is_used = name in own and (has_met_config or own[name] == value)
            if not is_used and _could_be_a_setting(name, value):
                shown = repr(value) if isinstance(value, str | int | float | None) else "..."
                raise ConfigError(
                    f"{base.__name__}.{name} has no effect there. Write it in the class as "
                    f"config = Config({name}={shown}). If it is not meant as a setting, rename it."
                )


def _could_be_a_setting(name: str, value: Any) -> bool:
    if value is None and Config.model_fields[name].default is None:
        return False
    try:
        Config(**{name: value})
    except ConfigError:
        return name == "history_processor"  # as a method, it has one parameter too many
    return True


def _check_imports(spec: AgentSpec) -> None:
    if spec.config.dataframes:
        require_extra("data", f"{spec.name}'s dataframes=True", "pandas", "pyarrow")
    for name in spec.config.allow_imports:
        package = name.partition(".")[0]
        if not package or (package not in sys.modules and not importlib.util.find_spec(package)):
            raise ConfigError(
                f"{spec.name}'s allow_imports names '{name}': install it, or take it off the list"
            )


def _check_contracts(kind: type[Agent]) -> None:
    for contract in contracts_of(kind).values():
        _ = contract.inputs, contract.returns


def _check_methods(spec: AgentSpec, kind: type[Agent]) -> None:
    _check_contracts(kind)
    if not spec.read_instance:
        for contract in contracts_of(kind).values():
            spec.narrowed(contract.delegations)
    if spec.agent is kind and spec.read_instance:
        try:
            inspect.signature(kind).bind()
        except TypeError as error:
            raise ConfigError(
                f"{spec.name}() cannot be made ({error}): list an instance in place of the class"
            ) from None
    check_methods(spec.agent, spec.tools)
