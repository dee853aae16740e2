"""The agents that a worker serves."""

from collections.abc import Sequence

from orchestrator._definitions.agent import AgentLike
from orchestrator._definitions.config import Config
from orchestrator._definitions.contracts import BoundContract, contracts_of
from orchestrator._definitions.errors import ConfigError
from orchestrator._definitions.planner import class_of
from orchestrator._definitions.settings import given
from orchestrator._remote.messages import Who
from orchestrator._runtime.launch import Subject


class Roster:
    """A request only picks from these by name. It cannot make a worker import anything."""

    def __init__(self, agents: Sequence[AgentLike], defaults: Config) -> None:
        self._agents = list({id(agent): agent for agent in agents}.values())
        self._defaults = given(defaults)
        self.names = sorted({class_of(agent).__name__ for agent in agents})

    def subject(self, who: Who) -> Subject:
        named = [agent for agent in self._agents if class_of(agent).__name__ == who.agent]
        if not named:
            raise ConfigError(f"{who.agent} is not served. Its file has: {', '.join(self.names)}.")
        classes = [agent for agent in named if isinstance(agent, type)]
        instances = [agent for agent in named if not isinstance(agent, type)]
        found = instances if who.is_instance or not classes else classes
        if len(found) != 1:
            raise ConfigError(
                f"an instance of {who.agent} was asked for. Instances do not travel, so the "
                f"worker's file needs exactly one at its top level, and it has {len(found)}."
            )
        if who.contract is None:
            return found[0]
        if not (contract := contracts_of(class_of(found[0])).get(who.contract)):
            raise ConfigError(f"{who.agent} has no contract '{who.contract}'")
        return BoundContract(found[0], contract)

    def base(self, who: Who) -> Config:
        named = {k: v for k, v in who.base.items() if k != "model" or v is not None}
        return Config(**self._defaults | named)
