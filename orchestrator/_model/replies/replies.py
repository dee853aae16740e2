"""What a model's reply means: whether it is whole, whether it is a refusal, and what it says."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pydantic_ai.messages import ModelResponse, ToolCallPart

from orchestrator._model.prompts.prompt import RUN_CODE, Prompt
from orchestrator._model.replies.fences import ParsedReply
from orchestrator._records.reason import Reason
from sandbox.embedding import sendable

_OTHER_EARLY_ENDS = {
    *("OTHER", "IMAGE_OTHER"),  # Google
    *("incomplete", "max_messages", "steered"),  # OpenAI's Responses
    *("abort", "error", "insufficient_system_resource"),  # servers that speak Chat Completions
}
"""The finish reasons of an unfinished reply that pydantic-ai does not map to one of its own."""

_CALL_MARKUP = re.compile(
    r"""(?<!`)(?:<tool_call>\s*+(?:[{\[<]|\w++\s*+[<(])|<function=\w|<invoke\ name="
    |\[TOOL_CALLS\]\s*+(?:\[|\w++[\[{]))""",
    re.VERBOSE,
)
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
    if _CALL_MARKUP.search(reply.prose):
        return True
    # An answer may show a call as an example, so JSON counts only at either end of the reply.
    texts = [reply.prose] if reply.text.startswith(("{", "[")) or reply.text[-1] in "}]" else []
    if reply.blocks and reply.text.endswith("```"):
        texts.append(reply.blocks[-1].text)
    return any(
        _ARGUMENTS.search(text) and any(name in tools for name in _CALLED_NAME.findall(text))
        for text in texts
    )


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
