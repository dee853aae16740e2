"""A loopback server that speaks enough of three providers' protocols for their real SDKs."""

import json
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

Call = namedtuple("Call", "name arguments")
Request = namedtuple("Request", "instructions texts results body")
INPUT, CACHED, OUTPUT = 1000, 400, 50
_ids = count()


def run_code(code):
    return Call("run_code", json.dumps({"code": code}))


def _text(content):
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content)
    return content or ""


class ChatCompletions:
    model, path = "openai-chat:gpt-4o-mini", "/v1/chat/completions"

    def read(self, body):
        """Yield the request's conversation as (kind, call id, text) entries."""
        for message in body["messages"]:
            if message["role"] == "tool":
                yield "result", message["tool_call_id"], _text(message["content"])
            elif calls := message.get("tool_calls"):
                yield from (("call", call["id"], "") for call in calls)
            else:
                yield message["role"], None, _text(message["content"])

    def write(self, text, calls, model):
        message = {"role": "assistant", "content": text}
        if calls:
            message["tool_calls"] = [
                {"id": f"call_{next(_ids)}", "type": "function", "function": call._asdict()}
                for call in calls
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
            "finish_reason": "tool_calls" if calls else "stop",
        }
        head = {"id": "c", "object": "chat.completion", "created": 1_780_000_000, "model": model}
        return head | {"choices": [choice], "usage": usage}


class Responses:
    model, path = "openai:gpt-4o-mini", "/v1/responses"

    def read(self, body):
        yield "system", None, body.get("instructions", "")
        for item in body["input"]:
            if item.get("type") == "function_call":
                yield "call", item["call_id"], ""
            elif item.get("type") == "function_call_output":
                yield "result", item["call_id"], _text(item["output"])
            else:
                yield item["role"], None, _text(item["content"])

    def write(self, text, calls, model):
        output = [
            {"type": "function_call", "id": f"fc_{n}", "call_id": f"call_{n}", **call._asdict()}
            for call, n in zip(calls, _ids, strict=False)
        ]
        if text:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            head = {"type": "message", "id": f"msg_{next(_ids)}", "status": "completed"}
            output.append(head | {"role": "assistant", "content": content})
        usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
        usage["input_tokens_details"] = {"cached_tokens": CACHED}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        head = {"id": "r", "object": "response", "created_at": 1_780_000_000, "model": model}
        return head | {"status": "completed", "output": output, "usage": usage}


class Messages:
    model, path = "anthropic:claude-haiku-4-5", "/v1/messages"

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

    def write(self, text, calls, model):
        content = [{"type": "text", "text": text}] if text else []
        for call in calls:
            try:
                arguments = json.loads(call.arguments)
            except ValueError:
                # This API can only send arguments as an object, so malformed JSON is wrapped in
                # one.
                arguments = {"raw": call.arguments}
            head = {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": call.name}
            content.append(head | {"input": arguments})
        usage = {"input_tokens": INPUT - CACHED, "output_tokens": OUTPUT}
        usage["cache_read_input_tokens"] = CACHED
        head = {"id": "m", "type": "message", "role": "assistant", "model": model, "usage": usage}
        return head | {"content": content, "stop_reason": "tool_use" if calls else "end_turn"}

    def stream(self, message):
        """Yield a reply as events, since the SDK streams whenever a reply could be long."""
        yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
        for index, block in enumerate(message["content"]):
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


APIS = [ChatCompletions(), Responses(), Messages()]


def _flaw(entries):
    """Say why a real provider would reject this conversation, or return None if it would not."""
    waiting = []
    for kind, id, text in [*entries, ("user", None, "end")]:
        if kind == "call":
            waiting.append(id)
        elif kind == "result":
            if id not in waiting:
                return "a result without its call"
            waiting.remove(id)
        elif kind == "user" and waiting:
            return "a call without its result"
        elif kind != "system" and not text:
            return "an empty message"
    return None


class Provider(ThreadingHTTPServer):
    """The server. A test sets `reply` to a function that decides how each request is answered.

    That function returns text, a list of tool calls, an HTTP status, or None to never answer.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api, self.reply = api, None
        self.requests, self.billed, self.hanging = [], [], []
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, api = self.server, self.server.api
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        entries = list(api.read(body))
        if flaw := _flaw(entries) or (not self.path.startswith(api.path) and "the wrong API"):
            return self._send(400, {"error": {"type": "invalid_request_error", "message": flaw}})

        def texts(*kinds):
            return [text for kind, _, text in entries if kind in kinds]

        request = Request(
            "".join(texts("system", "developer")), texts("user"), texts("result"), body
        )
        server.requests.append(request)
        reply = server.reply(request)
        if reply is None:
            server.hanging.append(request)
            return server.closing.wait()
        if isinstance(reply, int):
            return self._send(reply, {"error": {"type": "api_error", "message": "try later"}})
        server.billed.append(request)
        text, calls = (reply, []) if isinstance(reply, str) else (None, reply)
        return self._send(200, api.write(text, calls, body["model"]), body.get("stream"))

    def _send(self, status, payload, streamed=False):
        kind, data = "application/json", json.dumps(payload).encode()
        if streamed:
            events = self.server.api.stream(payload)
            kind = "text/event-stream"
            data = "".join(
                f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events
            ).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
