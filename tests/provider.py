"""A loopback server that speaks enough of three providers' protocols for their real SDKs."""

import base64
import json
import threading
from collections import namedtuple
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest

Call = namedtuple("Call", "name arguments")
Request = namedtuple("Request", "instructions texts results body images")
INPUT, CACHED, OUTPUT = 1000, 400, 50
_ids = count()


@dataclass
class Reply:
    """A reply in more detail than its text or its calls."""

    text: str | None = None
    calls: list = field(default_factory=list)
    finish: str | None = None
    """The finish reason, in the API's own word. The default is that of a whole reply."""
    call_id: str | None = None
    """The id of all its calls. By default each gets a new one."""
    fields: dict = field(default_factory=dict)
    """These replace fields at the top of the body."""
    events: object = None
    """A function that is given the list of a stream's events, and returns those to send."""
    searches: list = field(default_factory=list)
    """The queries of the web searches that the provider made first. Two of the APIs show them."""

    def ids(self):
        return [(self.call_id or f"call_{next(_ids)}", call) for call in self.calls]


@dataclass
class Failure:
    status: int
    headers: dict = field(default_factory=lambda: {"retry-after-ms": "1"})
    body: dict | None = None


HANG_UP = object()


def in_order(*replies):
    replies = iter(replies)
    return lambda request: next(replies)


def run_code(code):
    return Call("run_code", json.dumps({"code": code}))


def _text(content):
    if isinstance(content, list):
        return "".join(block.get("text", "(media)") for block in content)
    return content or ""


def _as_object(call):
    """Some APIs can only send arguments as an object, so malformed JSON is wrapped in one."""
    try:
        return json.loads(call.arguments)
    except ValueError:
        return {"raw": call.arguments}


def images_in(data):
    """Yield each image in a request's body, in any API's form, as its media type and its bytes."""
    match data:
        case {"type": "image_url", "image_url": {"url": url}} | {
            "type": "input_image",
            "image_url": url,
        }:
            media_type, _, encoded = url.removeprefix("data:").partition(";base64,")
            yield media_type, base64.b64decode(encoded)
        case {"type": "image", "source": {"media_type": media_type, "data": encoded}}:
            yield media_type, base64.b64decode(encoded)
        case {"inlineData": blob} | {"inline_data": blob}:
            media_type = blob.get("mimeType") or blob["mime_type"]
            yield media_type, base64.urlsafe_b64decode(blob["data"])
        case dict() | list():
            for item in data.values() if isinstance(data, dict) else data:
                yield from images_in(item)


class ChatCompletions:
    model, path = "openai-chat:gpt-4o-mini", "/v1/chat/completions"
    token_limit, filters = ["length"], ["content_filter"]
    other_ends = ["abort", "error"]
    zero_usage = {"usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}}

    def read(self, body):
        """Yield the request's conversation as (kind, call id, text) entries."""
        for message in body["messages"]:
            if message["role"] == "tool":
                yield "result", message["tool_call_id"], _text(message["content"])
            elif calls := message.get("tool_calls"):
                yield from (("call", call["id"], "") for call in calls)
            else:
                yield message["role"], None, _text(message["content"])

    def write(self, reply, model):
        message = {"role": "assistant", "content": reply.text}
        if reply.finish == "refusal":
            message = {"role": "assistant", "content": None, "refusal": reply.text}
        if reply.calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": call._asdict()}
                for id, call in reply.ids()
            ]
        usage = {
            "prompt_tokens": INPUT,
            "completion_tokens": OUTPUT,
            "total_tokens": INPUT + OUTPUT,
        }
        usage["prompt_tokens_details"] = {"cached_tokens": CACHED}
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": reply.finish or ("tool_calls" if reply.calls else "stop"),
        }
        head = {"id": "c", "object": "chat.completion", "created": 1_780_000_000, "model": model}
        return head | {"choices": [choice], "usage": usage}


class Responses:
    model, path = "openai:gpt-4o-mini", "/v1/responses"
    token_limit, filters = ["max_output_tokens"], ["content_filter"]
    other_ends = ["max_messages", "cancelled"]
    zero_usage = {"usage": {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}}

    def read(self, body):
        yield "system", None, body.get("instructions", "")
        for item in body["input"]:
            if item.get("type") == "function_call":
                yield "call", item["call_id"], ""
            elif item.get("type") == "function_call_output":
                yield "result", item["call_id"], _text(item["output"])
            elif item.get("type") != "web_search_call":
                yield item["role"], None, _text(item["content"])

    def write(self, reply, model):
        output = [
            {"type": "web_search_call", "id": f"ws_{next(_ids)}", "status": "completed"}
            | {"action": {"type": "search", "query": query}}
            for query in reply.searches
        ]
        output += [
            {"type": "function_call", "id": f"fc_{next(_ids)}", "call_id": id, **call._asdict()}
            for id, call in reply.ids()
        ]
        if reply.text:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            if reply.finish == "refusal":
                content = [{"type": "refusal", "refusal": reply.text}]
            head = {"type": "message", "id": f"msg_{next(_ids)}", "status": "completed"}
            output.append(head | {"role": "assistant", "content": content})
        usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
        usage["input_tokens_details"] = {"cached_tokens": CACHED}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        head = {"id": "r", "object": "response", "created_at": 1_780_000_000, "model": model}
        end = {"status": "completed"}
        if reply.finish in ("queued", "in_progress", "cancelled"):
            end = {"status": reply.finish}
        elif reply.finish not in (None, "refusal"):
            end = {"status": "incomplete", "incomplete_details": {"reason": reply.finish}}
        return head | end | {"output": output, "usage": usage}


class Messages:
    model, path = "anthropic:claude-haiku-4-5", "/v1/messages"
    token_limit, filters = ["max_tokens", "model_context_window_exceeded"], ["refusal"]
    other_ends = []
    zero_usage = {"usage": {"input_tokens": 0, "output_tokens": 0}}

    def read(self, body):
        yield "system", None, _text(body.get("system"))
        for message in body["messages"]:
            for block in message["content"] or [{"type": "text", "text": ""}]:
                if block["type"] == "tool_use":
                    yield "call", block["id"], ""
                elif block["type"] == "tool_result":
                    yield "result", block["tool_use_id"], _text(block["content"])
                else:
                    yield message["role"], None, block.get("text", block["type"])

    def write(self, reply, model):
        content = [block for query in reply.searches for block in self._search(query)]
        content += [{"type": "text", "text": reply.text}] if reply.text else []
        content += [
            {"type": "tool_use", "id": id, "name": call.name, "input": _as_object(call)}
            for id, call in reply.ids()
        ]
        usage = {"input_tokens": INPUT - CACHED, "output_tokens": OUTPUT}
        usage["cache_read_input_tokens"] = CACHED
        if reply.searches:
            searches = {"web_search_requests": len(reply.searches), "web_fetch_requests": 0}
            usage["server_tool_use"] = searches
        head = {"id": "m", "type": "message", "role": "assistant", "model": model, "usage": usage}
        finish = reply.finish or ("tool_use" if reply.calls else "end_turn")
        return head | {"content": content, "stop_reason": finish}

    def _search(self, query):
        id = f"srvtoolu_{next(_ids)}"
        yield {"type": "server_tool_use", "id": id, "name": "web_search", "input": {"query": query}}
        page = {"url": "https://example.com", "title": "Bolts", "encrypted_content": "opaque"}
        pages = [page | {"type": "web_search_result"}]
        yield {"type": "web_search_tool_result", "tool_use_id": id, "content": pages}

    def stream(self, message):
        """Yield a reply as events, since the SDK streams whenever a reply could be long."""
        start = {
            "content": [],
            "stop_reason": None,
            "usage": message["usage"] | {"output_tokens": 0, "server_tool_use": None},
        }
        yield {"type": "message_start", "message": message | start}
        for index, block in enumerate(message["content"]):
            if block["type"] == "web_search_tool_result":
                yield {"type": "content_block_start", "index": index, "content_block": block}
                yield {"type": "content_block_stop", "index": index}
                continue
            if block["type"] == "text":
                empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
            else:
                arguments = json.dumps(block["input"])
                empty, delta = (
                    {"input": {}},
                    {"type": "input_json_delta", "partial_json": arguments},
                )
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        delta = {"stop_reason": message["stop_reason"]}
        yield {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        yield {"type": "message_stop"}


class Gemini:
    model, path = "google:gemini-3-flash-preview", "/v1beta/models/"
    token_limit, filters = ["MAX_TOKENS"], ["SAFETY", "RECITATION", "PROHIBITED_CONTENT"]
    other_ends = ["MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "LANGUAGE", "OTHER"]
    zero_usage = {"usageMetadata": {"promptTokenCount": 0, "totalTokenCount": 0}}

    def read(self, body):
        yield "system", None, _text(body["systemInstruction"]["parts"])
        for content in body["contents"]:
            for part in content["parts"] or [{"text": ""}]:
                if call := part.get("functionCall"):
                    yield "call", call["id"], ""
                elif result := part.get("functionResponse"):
                    said = next(iter(result["response"].values()))
                    yield "result", result["id"], said if isinstance(said, str) else str(said)
                else:
                    yield content["role"], None, _text([part])

    def write(self, reply, model):
        parts = [{"text": reply.text}] if reply.text else []
        parts += [
            {"functionCall": {"id": id, "name": call.name, "args": _as_object(call)}}
            for id, call in reply.ids()
        ]
        content = {"role": "model", "parts": parts}
        usage = {"promptTokenCount": INPUT, "candidatesTokenCount": OUTPUT}
        usage |= {"cachedContentTokenCount": CACHED, "totalTokenCount": INPUT + OUTPUT}
        candidate = {"content": content, "finishReason": reply.finish or "STOP"}
        head = {"responseId": "g", "modelVersion": model}
        return head | {"candidates": [candidate], "usageMetadata": usage}


APIS = CHAT, RESPONSES, MESSAGES, GEMINI = [ChatCompletions(), Responses(), Messages(), Gemini()]


def name_of(api):
    return api.model.partition(":")[0]


def on(*apis):
    """Mark a test that uses the `provider` fixture as one for these APIs only."""
    return pytest.mark.parametrize("provider", apis, ids=name_of, indirect=True)


def _flaw(entries):
    """Say why a real provider would reject this conversation, or return None if it would not."""
    calls = [id for kind, id, _ in entries if kind == "call"]
    if len(calls) != len(set(calls)):
        return "a call id that is used twice"
    if not any(kind == "user" for kind, _, _ in entries):
        return "no message"
    waiting = []
    for kind, id, text in [*entries, ("user", None, "end")]:
        if kind == "call":
            waiting.append(id)
        elif kind != "system" and not text.strip():
            return "an empty message"
        elif kind == "result":
            if id not in waiting:
                return "a result without its call"
            waiting.remove(id)
        elif kind == "user" and waiting:
            return "a call without its result"
    return None


class Provider(ThreadingHTTPServer):
    """The server. A test sets `reply` to a function that decides how each request is answered.

    That function returns text, a list of tool calls, a `Reply`, an HTTP status, a `Failure`, the
    bytes of a body, `HANG_UP` to close the connection, or None to never answer.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api, self.reply = api, None
        self.requests, self.billed, self.hanging = [], [], []
        self.polls, self.cancels = [], []
        self.keeps_connections = False
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    @property
    def protocol_version(self):
        return "HTTP/1.1" if self.server.keeps_connections else "HTTP/1.0"

    def do_GET(self):
        """Answer a poll of a background response, which `reply` gets as the request None."""
        self.server.polls.append(self.path)
        self._answer(None, {})

    def do_POST(self):
        server, api = self.server, self.server.api
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/cancel"):
            server.cancels.append(self.path)
            return self._send(200, api.write(Reply(finish="cancelled"), ""))
        body = json.loads(data)
        entries = list(api.read(body))
        if flaw := _flaw(entries) or (not self.path.startswith(api.path) and "the wrong API"):
            return self._send(400, {"error": {"type": "invalid_request_error", "message": flaw}})

        def texts(*kinds):
            return [text for kind, _, text in entries if kind in kinds]

        instructions = "".join(texts("system", "developer"))
        request = Request(instructions, texts("user"), texts("result"), body, [*images_in(body)])
        server.requests.append(request)
        return self._answer(request, body)

    def _answer(self, request, body):
        server, api = self.server, self.server.api
        match reply := server.reply(request):
            case None:
                server.hanging.append(request)
                return server.closing.wait()
            case int():
                reply = Failure(reply)
            case str():
                reply = Reply(reply)
            case list():
                reply = Reply(calls=reply)
        if isinstance(reply, Failure):
            error = {"code": reply.status, "type": "api_error", "message": "try later"}
            return self._send(reply.status, reply.body or {"error": error}, reply.headers)
        server.billed.append(request)
        if reply is HANG_UP:
            return None
        if isinstance(reply, bytes):
            return self._send(200, reply)
        payload = api.write(reply, body.get("model", api.model.partition(":")[2])) | reply.fields
        if not body.get("stream"):
            return self._send(200, payload)
        events = (reply.events or list)(list(api.stream(payload)))
        stream = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
        return self._send(200, stream.encode(), {"Content-Type": "text/event-stream"})

    def _send(self, status, payload, headers=None):
        data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": str(len(data))}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
