"""The names that snippets write: checks an agent's own, and adapts those from elsewhere."""

import re
from collections.abc import Iterable, Iterator, Sequence

from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.agent import RESERVED
from orchestrator._spec.reading.agent_spec import AgentSpec, SubAgentSpec
from sandbox.embedding import check_name, pause

_NATIVE_RESERVED = ("run_code", "final_result")
_NAME_LENGTH = 1000
_FIX = (
    "Rename a tool with tool(..., name=...), or give a sub-agent another name with "
    "delegate_to(..., alias=...)."
)


def check_names(spec: AgentSpec, sub_agents: Sequence[SubAgentSpec]) -> None:
    """Refuse a name that the agent's language cannot write, or that stands for two things."""
    owners = [(name, "a tool") for tool in spec.tools for name in tool.global_names]
    owners += [(each.name, "a sub-agent") for each in sub_agents]
    native = [
        (f"{each.name}_{name}", "a contract") for each in sub_agents for name in each.contracts
    ]
    helper = ["help"] if spec.config.tool_docs == "on_demand" else []
    for names, reserved in ((owners, (*RESERVED, *helper)), (native, _NATIVE_RESERVED)):
        taken = dict.fromkeys(reserved, "a built-in")
        for name, owner in names:
            if name in taken:
                raise ConfigError(
                    f"in {spec.name}, '{name}' names {taken[name]} and {owner}. {_FIX}"
                )
            taken[name] = owner
    try:
        for name in _written_names(spec, sub_agents):
            check_name(name, spec.config.language or "python")
    except ValueError as error:
        raise ConfigError(f"in {spec.name}, {error}. {_FIX}") from None


def _written_names(spec: AgentSpec, sub_agents: Sequence[SubAgentSpec]) -> Iterable[str]:
    for tool in spec.tools:
        yield from tool.global_names
        for function in tool.functions:
            yield from function.name.split(".")
    for each in sub_agents:
        yield each.name
        yield from each.contracts


def usable_names(names: Iterable[str]) -> Iterator[str]:
    """Turn each name into one that both languages can write, and that no earlier one became."""
    taken = set[str]()
    latest: dict[str, str] = {}  # so that many equal names do not each try all the earlier ones
    for given in names:
        wanted = re.sub(r"\W|^(?=\d)", "_", given[:_NAME_LENGTH], flags=re.ASCII)
        name = latest.get(wanted, wanted)
        while name in taken or _is_reserved(name):
            pause()  # a server can choose names that make this search long
            name += "_"
        taken.add(name)
        latest[wanted] = name
        yield name


def _is_reserved(name: str) -> bool:
    try:
        check_name(name, "lua")
        check_name(name, "python")
    except ValueError:
        return True
    return name in ("__class__", "__dict__", "__name__")  # a namespace in Python has these itself
