"""What the front ends need from an orchestrator, beyond the public API."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from orchestrator._api.chat import Chat
from orchestrator._api.chat_access import conversation_of
from orchestrator._api.orchestrator import Orchestrator
from orchestrator._core.runtime import Runtime
from orchestrator._spec.declarations.agent import AgentLike
from orchestrator._spec.reading.agent_spec import AgentSpec

T = TypeVar("T")


def runtime_of(orchestrator: Orchestrator) -> Runtime:
    return orchestrator._runtime


def block_on(orchestrator: Orchestrator, work: Callable[[], Awaitable[T]]) -> T:
    return orchestrator._runtime.block_on(work)


async def start_isolated(orchestrator: Orchestrator, agent: AgentLike, **options: Any) -> Chat:
    """Start a chat in which nothing leads to another agent or to a person."""
    start = partial(orchestrator._start, agent, options, isolated=True)
    return await orchestrator._runtime.run(start, undo=Chat.stop)


async def redefine(
    orchestrator: Orchestrator, chat: Chat, agent: AgentLike, **options: Any
) -> list[str]:
    """Keep a chat's history and variables, and continue as this agent, with these settings.

    Return the names of any variables that the new settings have lost. After an error, none is lost.
    """
    target, conversation = orchestrator._new_run(options).target(agent), conversation_of(chat)
    conversation.define(target)
    chat._mailbox.target = target
    return await conversation.workspace.executor.change_to(await conversation.connected_spec())


def read_spec(
    orchestrator: Orchestrator, agent: AgentLike, options: Mapping[str, Any]
) -> AgentSpec:
    return orchestrator._read_spec(agent, options)
