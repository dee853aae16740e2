"""The agents that a worker serves."""

from collections.abc import Sequence

from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.agent import AgentLike, AgentOrContract
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.declarations.contracts import BoundContract, contracts_of
from orchestrator._spec.reading.reader import class_of
from orchestrator._spec.settings import given_fields
from orchestrator._temporal.messages import AgentReference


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
