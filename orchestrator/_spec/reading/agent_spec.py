"""An agent's definition, once it has been read, checked and given its settings."""

import hashlib
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator._records.bounds import MAX_NATIVE_NAME_LENGTH
from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.agent import Agent, AgentLike, ContextSource
from orchestrator._spec.declarations.budget import Budget
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.declarations.contracts import Contract, Narrowing
from orchestrator._spec.declarations.marks import ApprovalRule, rules_for
from orchestrator._spec.declarations.options import portable
from orchestrator._spec.declarations.tools import Tool
from orchestrator._spec.reading.own_methods import fixed_instructions
from orchestrator._spec.settings import did_you_mean
from orchestrator._spec.validation.schema import Schema


@dataclass(eq=False)
class AgentSpec:
    agent: AgentLike
    name: str
    instruction: str
    """Its docstring. It is empty if the agent has only `instructions`."""
    config: Config
    own_settings: set[str]
    """The fields of `config` that the agent set itself."""
    tools: list[Tool]
    returns: Schema | None
    budgets: list[Budget]
    read_instance: Callable[[Agent], "AgentSpec"] | None
    """Reads an instance of the class. Only a class with `__init__` or properties needs that."""
    sub_agents: dict[str, "SubAgentSpec"] = field(default_factory=dict)
    has_agent_tool: bool = True
    cache: dict[object, Any] = field(default_factory=dict, init=False)
    """Holds what other packages work out from this spec, such as its prompt."""

    @property
    def fixed_instructions(self) -> str:
        """Its docstring and any `instructions` that are plain text, for use outside a turn."""
        return "\n\n".join(filter(None, [self.instruction, fixed_instructions(self.agent)]))

    @property
    def uses_model(self) -> bool:
        return not hasattr(self.agent, "handle")

    @property
    def has_sandbox(self) -> bool:
        """Whether a model works on its tasks with snippets."""
        return self.uses_model and self.config.language is not None

    def contract_targets(self) -> dict[str, "Target"]:
        """Return the contracts that it may call, by their names as a model's native tools."""
        return {
            _native_name(f"{sub_agent.name}_{name}"): Target(sub_agent, contract)
            for sub_agent in self.sub_agents.values()
            for name, contract in sub_agent.contracts.items()
        }

    def reachable(self) -> list["AgentSpec"]:
        """List this agent, and all below it that run in the same process."""
        found = [self]
        for caller in found:
            local = (each.spec for each in caller.sub_agents.values() if not each.placement)
            found += dict.fromkeys(spec for spec in local if spec not in found)
        return found

    def isolated(self) -> "AgentSpec":
        """Return this agent without anything that leads to another agent or to a person."""
        tools = [tool for tool in self.tools if not tool.asks_a_person]
        return replace(self, tools=tools, sub_agents={}, has_agent_tool=False)

    def narrowed(self, delegations: Narrowing) -> "AgentSpec":
        """Return this agent with only the named sub-agents and contracts left to call."""
        if delegations is True:
            return self
        wanted = {delegations} if isinstance(delegations, str) else set(delegations or ())
        known, sub_agents = set(self.sub_agents), {}
        for name, sub_agent in self.sub_agents.items():
            spellings = {c: {c, f"{name}.{c}", f"{name}_{c}"} for c in sub_agent.contracts}
            known.update(*spellings.values())
            kept = {c: each for c, each in sub_agent.contracts.items() if spellings[c] & wanted}
            if name in wanted:
                sub_agents[name] = sub_agent
            elif kept:
                sub_agents[name] = replace(sub_agent, contracts=kept, takes_free_text=False)
        for name in sorted(wanted - known):
            raise ConfigError(
                f"delegations= names '{name}', which {self.name} does not list."
                f"{did_you_mean(name, known)} Choose from: {', '.join(sorted(known)) or 'nothing'}."
            )
        return replace(self, sub_agents=sub_agents)


@dataclass(frozen=True)
class Placement:
    """A queue, and the settings with which its worker configures the agent as the caller would."""

    queue: str
    base: dict[str, Any]
    """The orchestrator's settings, which the agent's own override."""
    keywords: dict[str, Any]
    """The settings that override the agent's own."""
    dataframes: bool = False
    """Whether DataFrames cross the queue as themselves, because the agent or its caller asked."""


@dataclass(eq=False)
class SubAgentSpec:
    """An agent as one caller lists it, with the options of that caller's `delegate_to`."""

    name: str
    spec: AgentSpec
    contracts: dict[str, Contract]
    takes_free_text: bool = True
    """Whether it takes tasks outside its contracts. Only then can it be long-lived."""
    budget: Budget | None = None
    context: ContextSource | None = None
    placement: Placement | None = None
    """Set if a worker runs it. Its spec then lists no sub-agents, since the worker reads those."""
    marks: Mapping[str, Any] = field(default_factory=dict)


class Arguments(dict[str, Any]):
    """A contract's checked arguments."""

    written: tuple[list[Any], dict[str, Any]]
    """The arguments before the check. A worker is sent these, and checks them again."""


@dataclass(frozen=True)
class Target:
    """Whom a call is to: an agent, or one of its contracts."""

    callee: SubAgentSpec
    contract: Contract | None = None
    delegations: Narrowing = True
    """The host's restriction on whom a root agent may call."""
    budgets: tuple[Budget, ...] = ()
    """The host's limits on the calls that a root agent makes."""
    isolated: bool = False
    """Whether a root agent is cut off from other agents and from people."""

    @property
    def name(self) -> str:
        return f"{self.callee.name}.{self.contract.name}" if self.contract else self.callee.name

    @property
    def spec(self) -> AgentSpec:
        return self.callee.spec

    @property
    def returns(self) -> Schema | None:
        return (self.contract and self.contract.returns) or self.spec.returns

    @property
    def approval_rules(self) -> list[ApprovalRule]:
        if self.contract:
            return rules_for(self.contract.name, self.callee.marks, self.contract.marks)
        return rules_for("", self.callee.marks)

    def prepare(self, task: Any) -> Any:
        """For a contract, check the task as its arguments. A mismatch is a `TypeError`."""
        return self.bind([task], {}) if self.contract else task

    def bind(self, args: list[Any], kwargs: dict[str, Any]) -> Arguments:
        """Check the arguments of a call to the contract. A mismatch is a `TypeError`."""
        assert self.contract
        arguments = Arguments(self.contract.inputs.bind(self.name, args, kwargs))
        arguments.written = args, kwargs
        return arguments


def _native_name(name: str) -> str:
    """Make a tool's name one that every provider accepts. A hash keeps changed names apart."""
    if name.isascii() and len(name) <= MAX_NATIVE_NAME_LENGTH:
        return name
    suffix = f"_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    # The end is kept, because that is the name of the contract.
    return (letters[len(suffix) - MAX_NATIVE_NAME_LENGTH :] + suffix).lstrip("0123456789")


def place(
    agent: str, queue: str, base: dict[str, Any], keywords: dict[str, Any], dataframes: bool
) -> Placement:
    check_queue(queue, f"the queue for {agent}")
    if not isinstance(keywords.get("model"), str | None):
        raise ConfigError(
            f"a Model object cannot go to the worker that runs {agent}: give the model's name, "
            "or put the object in the agent's own Config"
        )
    if (base | keywords).get("history_processor") is not None:
        raise ConfigError(
            f"a history_processor cannot go to the worker that runs {agent}: put it in the Config "
            "of each agent that needs it, and not in the orchestrator's or among the keywords"
        )
    if (base | keywords).get("native_tools"):
        raise ConfigError(
            f"native_tools cannot go to the worker that runs {agent}: put them in the Config of "
            "each agent that needs them, and not in the orchestrator's or among the keywords"
        )
    return Placement(queue, _for_worker(base), _for_worker(keywords), dataframes)


def check_queue(queue: object, what: str) -> None:
    if not (isinstance(queue, str) and queue.strip() and queue.isprintable()):
        raise ConfigError(f"{what} must be a name, not {queue!r}")


def _for_worker(settings: dict[str, Any]) -> dict[str, Any]:
    # A Model object cannot be sent, and the settings that were written for it stay behind with it.
    is_named = isinstance(settings.get("model"), str | None)
    names = ("model", "model_settings") if is_named else ()
    settings = {name: value for name, value in settings.items() if name != "history_processor"}
    if settings.get("native_tools"):  # a keyword has overridden them, or `place` would have raised
        del settings["native_tools"]
    return portable(settings) | {name: settings[name] for name in names if name in settings}
