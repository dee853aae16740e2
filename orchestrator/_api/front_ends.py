"""What the command, the notebook and the MCP server need, beyond what users are promised."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from orchestrator._api.chat import Chat
from orchestrator._api.orchestrator import Orchestrator
from orchestrator._core.conversation import Conversation
from orchestrator._core.run import conversation_in
from orchestrator._core.runtime import Runtime
from orchestrator._spec.agent import AgentLike
from orchestrator._spec.tasks import Script

T = TypeVar("T")


def runtime_of(orchestrator: Orchestrator) -> Runtime:
    return orchestrator._runtime


def block_on(orchestrator: Orchestrator, work: Callable[[], Awaitable[T]]) -> T:
    return orchestrator._runtime.block_on(work)


def conversation_of(chat: Chat) -> Conversation:
    return conversation_in(chat._mailbox)


async def start_isolated(orchestrator: Orchestrator, agent: AgentLike, **options: Any) -> Chat:
    """Start a chat in which nothing leads to another agent or to a person."""
    return await orchestrator._start(agent, options, isolated=True)


def redefine(orchestrator: Orchestrator, chat: Chat, agent: AgentLike, **options: Any) -> None:
    """Keep a chat's history and variables, and go on as this agent, with these settings."""
    target = orchestrator._new_run(options).target(agent)
    conversation_of(chat).define(target)
    chat._mailbox.target = target


async def copy_variables(chat: Chat, into: Mapping[str, Any], out: str = "") -> Any:
    """Set some variables in a chat's sandbox, and return the value of the one named `out`."""
    assert not out or out.isidentifier()
    return (await chat._ask(Script(out, guarded=False), into)).unwrap()
