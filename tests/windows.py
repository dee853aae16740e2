"""Models and servers with a small context window, which refuse a prompt that is over it."""

import json
import re

from pydantic_ai.exceptions import ModelHTTPError

from orchestrator import Agent
from orchestrator.testing import ScriptedModel
from tests.provider import CHAT, GEMINI, MESSAGES, RESPONSES, Failure, Reply


class Helper(Agent):
    """You help."""


def text_in(messages):
    parts = (part for message in messages for part in message.parts)
    return "\n".join(str(getattr(p, "content", None) or getattr(p, "args", "")) for p in parts)


def tokens_in(request):
    return len(request.instructions + text_in(request.messages)) // 4


def facts_in(text):
    """Stand in for a summary, by keeping each word such as `#17`."""
    return " ".join(dict.fromkeys(re.findall(r"#\d+", text))) or "Nothing."


def summarise(request):
    return facts_in(request.last)


def small_model(window, reply="fine", summary=summarise):
    """Make a model that gives no sizes when it refuses. Its `refused` lists those requests."""

    def within_window(answer):
        def check(request):
            if tokens_in(request) > window:
                model.refused.append(request)
                return ModelHTTPError(400, "scripted", {"code": "context_length_exceeded"})
            return answer(request) if callable(answer) else answer

        return check

    model = ScriptedModel(within_window(reply), repeat=True, summary=within_window(summary))
    model.refused = []
    return model


def message(number, words=60):
    return f"#{number} " + "word " * words


def _openai(text):
    error = {"type": "invalid_request_error", "code": "context_length_exceeded", "message": text}
    return {"error": error}


def _anthropic(text):
    return {"type": "error", "error": {"type": "invalid_request_error", "message": text}}


def _google(text):
    return {"error": {"code": 400, "status": "INVALID_ARGUMENT", "message": text}}


_ERRORS = {CHAT: _openai, RESPONSES: _openai, MESSAGES: _anthropic, GEMINI: _google}
REFUSALS = [
    (
        CHAT,
        "This model's maximum context length is {limit} tokens. However, your messages resulted "
        "in {used} tokens. Please reduce the length of the messages.",
    ),
    (
        CHAT,
        "Input tokens exceed the configured limit of {limit} tokens. Your messages resulted in "
        "{used} tokens. Please reduce the length of the messages.",
    ),
    (
        CHAT,
        "This model's maximum context length is {window} tokens. However, you requested 99999 "
        "tokens ({used} in the messages, 8192 in the completion). Please reduce the length of the "
        "messages or completion.",
    ),
    (
        RESPONSES,
        "Your input exceeds the context window of this model. Please adjust your input and try "
        "again.",
    ),
    (MESSAGES, "prompt is too long: {used} tokens > {limit} maximum"),
    (
        MESSAGES,
        "input length and `max_tokens` exceed context limit: {used} + 8192 > {window}, decrease "
        "input length or `max_tokens` and try again",
    ),
    (
        GEMINI,
        "The input token count ({used}) exceeds the maximum number of tokens allowed ({limit}).",
    ),
    (GEMINI, "The input token count exceeds the maximum number of tokens allowed {limit}."),
]


def serve_with_window(provider, limit, words, reply=lambda request: "fine"):
    """Have the server count a token for every three bytes. Return a list of what it refuses."""
    refused = []

    def answer(request):
        used = len(json.dumps(request.body)) // 3
        if used > limit:
            refused.append(request)
            text = words.format(used=used, limit=limit, window=limit + 8192)
            return Failure(400, body=_ERRORS[provider.api](text))
        is_summary = request.instructions.startswith("You summarise")
        given = facts_in(request.texts[0]) if is_summary else reply(request)
        given = Reply(given) if isinstance(given, str) else Reply(calls=given)
        given.fields = _usage(provider.api, used)
        return given

    provider.reply = answer
    return refused


def _usage(api, tokens):
    [(key, zeros)] = api.zero_usage.items()
    return {key: {name: 5 if re.match("output|compl", name) else tokens for name in zeros}}
