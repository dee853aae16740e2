"""What a model's reply means: whether it is whole, whether it is a refusal, and what it says."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart

from orchestrator._model.prompts.prompt import FINAL_RESULT, RUN_CODE, Prompt
from orchestrator._model.replies.fences import ParsedReply, before_invented_output
from orchestrator._records.reason import Reason
from sandbox.embedding import sendable

_OTHER_EARLY_ENDS = {
    *("OTHER", "IMAGE_OTHER"),  # Google
    *("incomplete", "max_messages", "steered"),  # OpenAI's Responses
    *("abort", "error", "insufficient_system_resource"),  # servers that speak Chat Completions
}
"""The finish reasons of an unfinished reply that pydantic-ai does not map to one of its own."""

_CALL_TAG = re.compile(
    r"""(?<!`) [<\[] [^<>\[\]\s]{0,30}?
    (?: (?:tool|function)[_▁-]?(?:call|code|use) | python_tag | invoke | function= )
    (?: [^<>\[\]\s]{0,30}+ (?:[ ]\w++="[^"]{0,80}+")*+ ) [>\]]
    \s*+ (?: [{\[<] | [\w.:]++ \s*+ [<(\[{=] | import[ ] )
    | \bto=[\w.]++ [^\n{<]{0,20}+ (?: \{ | <\| )""",
    re.VERBOSE | re.IGNORECASE,
)
"""A tag that opens a call, in any model's brackets, or a recipient, and then the call itself."""
_CALL_FENCES = ("tool_code", "tool_call", "tool_use", "function_call")
_AFTER_A_NAME = r"""(?:[^\w\s.,;?!`]|\s|,(?=\s*+")|<[^<>]{1,60}+>|\d|json|action.input){0,30}?"""
_NAMED_ARGUMENT = r"""(?:[({]\s*+["']?\w++["']?\s*+[:=]|<[^<>\s]{1,40}+[ ]name=)"""
_CALLED_NAME = re.compile(r'"(?:name|tool|tool_name|function)"\s*+:\s*+"(?:functions\.)?([\w-]++)"')
_ARGUMENTS = re.compile(r'"(?:arguments|parameters|args|input)"\s*+:')
_ESCAPE = re.compile(
    r"\\(?:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?P<lone>ud[89a-f][0-9a-f]{2})|.)", re.IGNORECASE
)


def refusal(response: ModelResponse) -> Reason | None:
    """If the model refused or a content filter stopped it, give the provider's reason."""
    if response.finish_reason != "content_filter":
        return None
    details = response.provider_details or {}
    keys = ("finish_reason", "block_reason", "block_reason_message", "refusal")
    said = ": ".join(str(details[key]) for key in keys if details.get(key)) or "content_filter"
    return Reason("model_refused", sendable(f"The provider refused to answer ({said})."))


def early_end(response: ModelResponse) -> str | None:
    """If the model did not finish its reply, say so in words for the model."""
    given = (response.provider_details or {}).get("finish_reason") or response.finish_reason
    if response.finish_reason == "length":
        cause, advice = f"was cut off at the token limit ({given})", "Send a shorter one."
    elif response.finish_reason == "error" or given in _OTHER_EARLY_ENDS:
        cause, advice = f"was stopped by the provider ({given})", "Try again."
    elif response.state != "complete":
        cause, advice = "was cut off, because its stream ended early", "Send it again."
    else:
        return None
    return f"Your reply {cause}. It was not taken as your answer, and none of it ran. {advice}"


def filled_the_window(response: ModelResponse) -> bool:
    return (response.provider_details or {}).get("finish_reason") == "model_context_window_exceeded"


def leaked_call(reply: ParsedReply, tools: Collection[str], language: str | None) -> str | None:
    """If the reply is a tool call that was written as text, say so in words for the model.

    Such a call is not run, because the model may only be quoting it. `language` is given in the
    text protocol, which runs code although it has no tools.
    """
    names = [RUN_CODE] if language else tools
    if not (names and _is_a_call(reply, names)):
        return None
    how = f"Write code in a ```{language} block" if language else "Make it as a real tool call"
    return f"You wrote a tool call as text, so it did not run. {how}, or give your answer."


def _is_a_call(reply: ParsedReply, tools: Collection[str]) -> bool:
    if _CALL_TAG.search(reply.prose) or any(block.tag in _CALL_FENCES for block in reply.blocks):
        return True
    # An answer may show a call as an example, so one with no tag counts only at either end.
    is_at_an_end = reply.text.startswith(("{", "[", "<")) or reply.text[-1] in "}])>"
    texts = [reply.prose] if is_at_an_end else []
    if reply.blocks and reply.text.endswith("```"):
        texts.append(reply.blocks[-1].text)
    return any(_calls_one_of(tools, text) for text in texts)


def _calls_one_of(tools: Collection[str], text: str) -> bool:
    """Look for a tool's name with arguments: as JSON's fields, as a tag, or past some markup."""
    if _ARGUMENTS.search(text) and any(name in tools for name in _CALLED_NAME.findall(text)):
        return True
    name = f"(?:{'|'.join(map(re.escape, tools))})"
    called = rf"(?<![`\w]){name}{_AFTER_A_NAME}{_NAMED_ARGUMENT}|</{name}>"
    return bool(re.search(called, text, re.IGNORECASE))


def without_invented_output(response: ModelResponse, language: str | None) -> ModelResponse:
    """In the text protocol, end a reply where its model goes on as if its code had run."""
    if not (language and (text := response.text)) or response.tool_calls:
        return response
    kept = before_invented_output(text, language)
    if len(kept) == len(text) - text.count("\r\n"):
        return response
    others = [part for part in response.parts if not isinstance(part, TextPart)]
    response = replace(response, parts=[*others, TextPart(kept)])
    if early_end(response):  # what is kept is whole, even if the rest ran on to the token limit
        return replace(response, finish_reason="stop", provider_details=None, state="complete")
    return response


def others_than(call: ToolCallPart, response: ModelResponse) -> int:
    """Count the other calls of a reply. One that only repeats an answer is not another."""
    calls = response.tool_calls
    if call.tool_name != FINAL_RESULT:
        return len(calls) - 1
    return sum((other.tool_name, other.args) != (FINAL_RESULT, call.args) for other in calls)


def arguments_of(call: ToolCallPart) -> dict[str, Any]:
    """Return a call's arguments, or raise `TypeError` with words for the model."""
    try:
        arguments = json.loads(call.args or "{}") if isinstance(call.args, str) else call.args or {}
    except (ValueError, RecursionError) as error:
        raise TypeError(f"The arguments of {call.tool_name} are not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise TypeError(f"The arguments of {call.tool_name} must be a JSON object.")
    return arguments


def answer_in(reply: ParsedReply, prompt: Prompt) -> Any:
    """Return the JSON in a reply that should be data, and otherwise the reply's text."""
    if prompt.returns and prompt.returns.json.get("type") != "string":
        for text in (reply.text, *(block.text for block in reply.blocks)):
            with suppress(ValueError, RecursionError):
                return json.loads(sendable_json(text))
    return reply.text


def sendable_json(text: str) -> str:
    """Replace each lone surrogate in JSON with U+FFFD, also one that is written as an escape."""
    return _ESCAPE.sub(lambda escape: r"\ufffd" if escape["lone"] else escape[0], sendable(text))
