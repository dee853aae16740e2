"""Calls the user's own function over the messages that are about to be sent."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelRequest, UserPromptPart

from orchestrator._model.history.pairing import paired, problem_with
from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason
from sandbox.embedding import call_function, in_slices, pause


async def call_processor(
    processor: Callable[..., Any], messages: list[ModelMessage]
) -> list[ModelMessage]:
    """Return what the function makes of a copy of the messages, or raise `CancelCall`."""
    copies = await in_slices(_copied, messages)
    try:
        result = await call_function(processor, [copies], {})
    except (Exception, SystemExit) as error:
        raise CancelCall(Reason.raised("failed", "history_processor failed", error)) from error
    if problem := problem_with(result):
        raise CancelCall(Reason("failed", f"The result of history_processor {problem}."))
    return _with_times_of(messages, list(result))


async def processed(
    processor: Callable[..., Any], messages: list[ModelMessage]
) -> list[ModelMessage]:
    """Call the function, and repair its result so that a provider accepts it."""
    result, last = await call_processor(processor, messages), messages[-1]
    if not (result and isinstance(result[-1], ModelRequest) and result[-1].parts):
        problem = "must end with a ModelRequest that has parts, for the model to reply to"
        raise CancelCall(Reason("failed", f"The result of history_processor {problem}."))
    *earlier, request = paired(result)
    assert isinstance(request, ModelRequest) and isinstance(last, ModelRequest)
    ours = replace(request, instructions=last.instructions, conversation_id=last.conversation_id)
    return [*earlier, ours]


def _with_times_of(given: list[ModelMessage], made: list[ModelMessage]) -> list[ModelMessage]:
    """If the function rebuilt each part, give them their times, by which compaction knows them."""
    if [len(each.parts) for each in given] != [len(each.parts) for each in made]:
        return made
    for old, new in zip(given, made, strict=True):
        for old_part, new_part in zip(old.parts, new.parts, strict=True):
            if isinstance(old_part, UserPromptPart) and isinstance(new_part, UserPromptPart):
                new_part.timestamp = old_part.timestamp
    return made


def _copied(messages: list[ModelMessage]) -> list[ModelMessage]:
    copies = []
    for message in messages:
        pause()
        copies.append(deepcopy(message))
    return copies
