"""What the front ends and the toolset need from a chat, beyond the public API."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from orchestrator._api.chat import Chat
from orchestrator._core.conversation.conversation import Conversation
from orchestrator._core.run import conversation_in
from orchestrator._model.prompts import feedback
from orchestrator._records.outcome import Cancel, Ok, media_for_a_model
from orchestrator._records.text import listed
from orchestrator._records.trace import EXPOSED_BY
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.reading.tasks import ScriptTask, host_attachments
from sandbox import Mount, Result
from sandbox.embedding import FunctionCall, Marker, in_slices, split_images

T = TypeVar("T")

_NEEDS_APPROVAL = (
    "Error (needs_approval): A person must approve the call to {calls}, and {asker} has no way to "
    "ask one. The call was not made, and the code stopped there. Its earlier calls have had their "
    "effects, and the variables are as they were before it."
)


async def on_its_loop(chat: Chat, work: Callable[[], Awaitable[T]]) -> T:
    return await chat._run.runtime.run(work)


def conversation_of(chat: Chat) -> Conversation:
    return conversation_in(chat._mailbox)


async def run_models_code(chat: Chat, code: str) -> Ok | Cancel:
    """Do what `Chat.eval` does, for code that a model outside the tree wrote."""
    return await chat._ask(ScriptTask(code, by_model=True))


async def add_files(chat: Chat, files: Mapping[str, Path | Mount]) -> None:
    """Put files in a chat's working folder, for its next script."""
    conversation = conversation_of(chat)
    given = await host_attachments(conversation.spec, None, files, for_a_script=True)
    conversation.attach(replace(given, description=""))


def keep_types(chat: Chat) -> None:
    """Have dates, times, durations and decimals come out of a chat's Python as themselves.

    It is for a chat that runs only the host's scripts: a model's answer has to be plain data.
    """
    executor = conversation_of(chat).workspace.executor
    executor.marker = executor.marker or Marker()


async def evaluate(chat: Chat, request: str | FunctionCall) -> Result:
    """Read from a chat's sandbox between turns, with no tool and no trace."""
    conversation = conversation_of(chat)
    return await conversation.workspace.executor.evaluate(request, conversation.memory)


def take_rewritten_files(chat: Chat) -> dict[str, bytes]:
    return conversation_of(chat).workspace.executor.take_rewritten_files()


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
    value, _ = await in_slices(split_images, last.value)  # they are in the outcome's `media` too
    media = media_for_a_model(outcomes)
    told = feedback.describe_result(
        problem, value, snippet, media, config, EXPOSED_BY in last.trace.details
    )
    if last.ok:  # an error's message has the losses already
        details = snippet.details
        lost, reset = details.get("lost", []), details.get("reset", [])
        return "\n".join([*feedback.replacement(lost, reset, replaced="replaced" in details), told])
    return told
