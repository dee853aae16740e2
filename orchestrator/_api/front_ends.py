"""What the command, the notebook, the MCP server and the toolset need, beyond the public API."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from orchestrator._api.chat import Chat
from orchestrator._api.orchestrator import Orchestrator
from orchestrator._core.conversation.conversation import Conversation
from orchestrator._core.run import conversation_in
from orchestrator._core.runtime import Runtime
from orchestrator._interop.adapters import ToolsetTarget
from orchestrator._model.prompts import feedback
from orchestrator._records.errors import CancelCall, OutcomeError
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.text import listed
from orchestrator._spec.declarations.agent import AgentLike
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.declarations.options import CheckedOptions
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.reading.reader import read_root
from orchestrator._spec.reading.tasks import host_attachments
from orchestrator._spec.settings import given_fields
from sandbox import Result
from sandbox.embedding import in_slices, split_images

T = TypeVar("T")

_NEEDS_APPROVAL = (
    "Error (needs_approval): A person must approve the call to {calls}, and {asker} has no way to "
    "ask one. The call was not made, and the code stopped there. Its earlier calls have had their "
    "effects, and the variables are as they were before it."
)


def runtime_of(orchestrator: Orchestrator) -> Runtime:
    return orchestrator._runtime


def block_on(orchestrator: Orchestrator, work: Callable[[], Awaitable[T]]) -> T:
    return orchestrator._runtime.block_on(work)


async def on_its_loop(chat: Chat, work: Callable[[], Awaitable[T]]) -> T:
    return await chat._run.runtime.run(work)


def conversation_of(chat: Chat) -> Conversation:
    return conversation_in(chat._mailbox)


async def start_isolated(orchestrator: Orchestrator, agent: AgentLike, **options: Any) -> Chat:
    """Start a chat in which nothing leads to another agent or to a person."""
    return await orchestrator._start(agent, options, isolated=True)


async def redefine(
    orchestrator: Orchestrator, chat: Chat, agent: AgentLike, **options: Any
) -> list[str]:
    """Keep a chat's history and variables, and continue as this agent, with these settings.

    Return the names of any variables that the new settings have lost. After an error, none is lost.
    """
    target, conversation = orchestrator._new_run(options).target(agent), conversation_of(chat)
    conversation.define(target)
    chat._mailbox.target = target
    try:
        return await conversation._executor.change_to(await conversation.connected_spec())
    except CancelCall as cancel:
        raise OutcomeError(cancel.reason) from None


async def add_files(chat: Chat, files: Mapping[str, Path]) -> None:
    """Copy files into a chat's working folder, for its next script."""
    conversation = conversation_of(chat)
    given = await host_attachments(conversation.spec, None, files, for_a_script=True)
    try:
        conversation._executor.attach(conversation.spec, given)
    except CancelCall as cancel:
        raise OutcomeError(cancel.reason) from None


async def read_variable(chat: Chat, name: str) -> Result:
    """Copy a variable out of a chat's sandbox. If it is not data, the result has an error."""
    conversation = conversation_of(chat)
    try:
        return await conversation._executor.read_variable(name, conversation.memory)
    except CancelCall as cancel:
        raise OutcomeError(cancel.reason) from None


def read_spec(
    orchestrator: Orchestrator, agent: AgentLike, options: Mapping[str, Any]
) -> AgentSpec:
    """Check an agent and the options for it. Unlike a run, this needs no event loop."""
    checked = CheckedOptions(**options)
    settings = {k: v for k, v in given_fields(checked).items() if k in Config.model_fields}
    return read_root(agent, orchestrator._config, settings, checked.delegations).spec


async def start_for_toolset(
    orchestrator: Orchestrator, agent: AgentLike, inputs: Any, options: Mapping[str, Any]
) -> Chat:
    """Start a chat whose scripts together count as one turn, under a budget as for `execute`."""

    async def start() -> Chat:
        run = orchestrator._new_run(options, one_call=True)
        target = ToolsetTarget(**vars(run.target(agent, scripts_only=True)))
        given = await host_attachments(target.spec, inputs, run.options.files)
        try:
            mailbox = await run.start_conversation(target, run.root_scope(), attachments=given)
        except CancelCall as cancel:
            raise OutcomeError(cancel.reason) from None
        return Chat(run, mailbox)

    orchestrator._runtime.check_loop()
    return await orchestrator._runtime.run(start, undo=Chat.stop)


async def describe_script(outcomes: list[Ok | Cancel], config: Config, asker: str) -> str:
    """Tell a model outside the tree what came of its script, as our own models are told.

    `outcomes` has one for each pause in the script, and then the last. If that is a pause too,
    the model is told that `asker` cannot ask a person, and its next script gives this one up.
    """
    last, problem = outcomes[-1], None
    if last.pending:
        calls = listed(list(dict.fromkeys(request.tool for request in last.pending)))
        problem = _NEEDS_APPROVAL.format(calls=calls, asker=asker)
    elif not last.ok:
        problem = f"Error ({last.reason.error}): {last.reason.message}"
    assert last.trace
    snippet = next(iter(last.trace.children), last.trace)
    snippet = replace(snippet, output="".join(outcome.output for outcome in outcomes))
    value, _ = await in_slices(split_images, last.value)  # they are in the outcome's `images` too
    images = [image for outcome in outcomes for image in outcome.images]
    told = feedback.describe_result(problem, value, snippet, images, config)
    if last.ok:  # an error's message has the losses already
        details = snippet.details
        lost, reset = details.get("lost", []), details.get("reset", [])
        return "\n".join([*feedback.replacement(lost, reset, replaced="replaced" in details), told])
    return told
