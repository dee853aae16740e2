"""An MCP server over HTTP on loopback that sends what a test gives it, valid or not."""

import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from orchestrator.mcp import MCPTools
from orchestrator.testing import ScriptedModel
from tests.agents import agent

DROP = object()
"""As a reply, this closes the connection without an answer."""


def text(words):
    return {"type": "text", "text": words}


def record(properties, **keywords):
    return {"type": "object", "properties": properties, **keywords}


class ScriptedServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.tools = []
        self.calls = []
        """The name and the arguments of each call that was run."""
        self.instructions = None
        self.sessions = set()
        self.initializations = 0
        self.keeps_sessions = True
        self.unknown_session_status = 404
        self.is_down = False
        self.replies = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client may stop waiting
            super().handle_error(request, address)

    def add(self, name, reply=None, **definition):
        """Add a tool. `reply` is a result, an `{"error": ...}`, `DROP`, or a function for one."""
        self.tools.append({"name": name, "inputSchema": {"type": "object"}, **definition})
        self.replies[name] = {"content": [text("ok")]} if reply is None else reply

    def agent(self, *replies, **settings):
        return agent("Lead", *replies, tools=[MCPTools("S", self.url)], **settings)

    async def prompt(self, orc, **settings):
        model = ScriptedModel("done")
        (await orc.execute(self.agent(**settings), "go", model=model)).unwrap()
        return model.requests[0].instructions


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(405)

    def do_DELETE(self):
        self.server.sessions.discard(self.headers["Mcp-Session-Id"])
        self._send(200)

    def do_POST(self):
        server = self.server
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if server.is_down:
            self._answer(message, DROP)
        elif message["method"] == "initialize":
            self._initialize(message)
        elif self.headers["Mcp-Session-Id"] not in server.sessions:
            self._send(server.unknown_session_status)
        elif "id" not in message:
            self._send(202)
        elif message["method"] == "tools/list":
            self._answer(message, {"tools": server.tools})
        else:
            name = message["params"]["name"]
            server.calls.append((name, message["params"]["arguments"]))
            reply = server.replies[name]
            self._answer(message, reply() if callable(reply) else reply)

    def _initialize(self, message):
        self.server.initializations += 1
        session = f"session-{self.server.initializations}"
        self.server.sessions.add(session)
        result = {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "scripted", "version": "1"},
            "instructions": self.server.instructions,
        }
        self._answer(message, result, session)

    def _answer(self, message, reply, session=None):
        if reply is DROP:
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        if "tools" in reply and not self.server.keeps_sessions:
            self.server.sessions.clear()
        outcome = reply if "error" in reply else {"result": reply}
        self._send(200, json.dumps({"jsonrpc": "2.0", "id": message["id"], **outcome}), session)

    def _send(self, status, body="", session=None):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if session:
            self.send_header("Mcp-Session-Id", session)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass
