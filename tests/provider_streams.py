"""Has the loopback provider stream its replies a few characters at a time, in every API."""

import json
import threading

import pytest

from tests.provider import CHAT, GEMINI, MESSAGES, RESPONSES, _Handler


def pieces(text):
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def _chat_events(payload):
    [choice] = payload["choices"]
    head = payload | {"object": "chat.completion.chunk", "usage": None}

    def chunk(finish=None, **delta):
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    for piece in pieces(choice["message"]["content"] or ""):
        yield chunk(content=piece)
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        function = call["function"]
        yield chunk(tool_calls=[call | {"index": index, "function": function | {"arguments": ""}}])
        for piece in pieces(function["arguments"]):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
    yield chunk(choice["finish_reason"])
    yield head | {"choices": [], "usage": payload["usage"]}


def _responses_events(payload):
    begun = payload | {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": begun | {"incomplete_details": None}}
    for index, item in enumerate(payload["output"]):
        is_call = item["type"] == "function_call"
        empty = item | ({"arguments": ""} if is_call else {"content": []})
        yield {"type": "response.output_item.added", "output_index": index, "item": empty}
        kind = "function_call_arguments" if is_call else "output_text"
        place = {"item_id": item["id"], "output_index": index, "content_index": 0}
        for piece in pieces(item["arguments"] if is_call else item["content"][0]["text"]):
            yield {"type": f"response.{kind}.delta", "delta": piece, **place}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{payload['status']}", "response": payload}


def _messages_events(payload):
    for event in MESSAGES.stream(payload):
        if event["type"] != "content_block_delta":
            yield event
            continue
        key = "text" if "text" in event["delta"] else "partial_json"
        for piece in pieces(event["delta"][key]):
            yield event | {"delta": event["delta"] | {key: piece}}


def _gemini_events(payload):
    [candidate] = payload["candidates"]
    head = {key: payload[key] for key in ("responseId", "modelVersion")}
    for part in candidate["content"]["parts"]:
        for each in [{"text": piece} for piece in pieces(part.get("text", ""))] or [part]:
            yield head | {"candidates": [{"content": {"role": "model", "parts": [each]}}]}
    yield payload | {"candidates": [candidate | {"content": {"role": "model", "parts": []}}]}


_EVENTS = {
    CHAT: _chat_events,
    RESPONSES: _responses_events,
    MESSAGES: _messages_events,
    GEMINI: _gemini_events,
}
BREAK_OFF = object()
"""Among a stream's events, it drops the connection in the middle of the body."""


class _StreamingHandler(_Handler):
    def _answer(self, request, body):
        self.is_streamed = body.get("stream") or "streamGenerateContent" in self.path
        self.server.streamed.append(bool(self.is_streamed))
        return super()._answer(request, body | {"stream": False})

    def _send(self, status, payload, headers=None):
        if not (status == 200 and self.is_streamed):
            return super()._send(status, payload, headers)
        events = self.server.edit(list(_EVENTS[self.server.api](payload)))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        if BREAK_OFF in events:
            self.send_header("Content-Length", str(10**6))
        self.end_headers()
        for event in events:
            if isinstance(event, threading.Event):
                event.wait(20)
            elif event is not BREAK_OFF:
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        return None


@pytest.fixture
def streaming(provider):
    """The provider, with `streamed`, which says of each request whether it asked for a stream.

    A test can set `edit` to a function that is given a stream's events, and returns those to send.
    The stream waits at a `threading.Event` among them.
    """
    provider.RequestHandlerClass, provider.streamed, provider.edit = _StreamingHandler, [], list
    return provider
