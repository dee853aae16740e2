"""One customer's visit: it holds their chat, and runs a turn for each command from the page."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

import anyio
from agents import Support
from anyio.abc import TaskGroup
from shop import Shop
from starlette.websockets import WebSocket, WebSocketDisconnect

from orchestrator import Chat, Orchestrator, Stream

_TAKEN_OVER = 4000
"""The code with which a socket is closed when another tab has the chat."""
_MAX_MESSAGE_LENGTH = 4000


class Visit:
    _chat: Chat

    def __init__(self, orc: Orchestrator, shop: Shop, customer: int, socket: WebSocket) -> None:
        self._orc = orc
        self._shop = shop
        self._customer = customer
        self._socket = socket
        self._lifetime = anyio.CancelScope()
        self._ended = anyio.Event()
        self._turn: anyio.CancelScope | None = None

    async def run(self, after: "Visit | None") -> None:
        try:
            if after:
                after._lifetime.cancel()
                await after._ended.wait()
            self._chat = await self._open_chat()
            try:
                with self._lifetime:
                    await self._serve()
            finally:
                with anyio.CancelScope(shield=True):
                    await self._chat.stop()  # a refund that waits stays pending in the store
        finally:
            self._ended.set()
        if self._lifetime.cancelled_caught:
            with suppress(WebSocketDisconnect, RuntimeError):
                await self._socket.close(_TAKEN_OVER)

    async def _open_chat(self) -> Chat:
        context = {"customer": self._customer, "shop": self._shop}
        if id := self._shop.chat_of(self._customer):
            return await self._orc.resume(Support, id, context=context)
        chat = await self._orc.start(Support, context=context)
        self._shop.set_chat(self._customer, chat.id)
        return chat

    async def _serve(self) -> None:
        async with anyio.create_task_group() as tasks:
            await self._send_state()
            if self._chat.can_continue:  # the server died in the middle of a turn
                self._begin(tasks, Stream(self._chat.continue_turn))
            async for command in self._socket.iter_json():
                if command == {"type": "stop"} and self._turn:
                    self._turn.cancel()
                elif not self._turn and (stream := self._stream_for(command)):
                    self._begin(tasks, stream)
                elif not self._turn:
                    await self._send_state()
            tasks.cancel_scope.cancel()

    def _stream_for(self, command: object) -> Stream | None:
        pending = [request.id for request in self._chat.pending]
        match command:
            case {"type": "message", "text": str(text)} if 0 < len(text) <= _MAX_MESSAGE_LENGTH:
                self._add_line("customer", text)
                return self._chat.stream(text)
            case {"type": "approve", "id": id} if id in pending:
                self._add_line("note", "You approved the refund.")
                return Stream(self._chat.approve, id)
            case {"type": "deny", "id": id} if id in pending:
                self._add_line("note", "You denied the refund.")
                return Stream(self._chat.deny, id)
        return None

    def _begin(self, tasks: TaskGroup, stream: Stream) -> None:
        self._turn = anyio.CancelScope()
        tasks.start_soon(self._take_turn, stream, self._turn)

    async def _take_turn(self, stream: Stream, turn: anyio.CancelScope) -> None:
        await self._send_state()
        words: dict[str, str] = {}
        try:
            with turn:  # the Stop button cancels this, and leaving the stream ends the whole tree
                async with stream:
                    async for event in stream:
                        await self._send(data := event.to_dict())
                        _collect_words(data, words)
        finally:
            for text in words.values():
                self._add_line("agent", text)
        if turn.cancelled_caught:
            self._add_line("note", "Stopped.")
        elif not ((outcome := stream.outcome).ok or outcome.pending):
            self._add_line("note", "Something went wrong. Please try again.")
        elif outcome.ok and str(outcome.value) not in "".join(words.values()):
            self._add_line("agent", str(outcome.value))  # a snippet gave it, with `finish`
        self._turn = None
        await self._send_state()

    def _add_line(self, role: str, text: str) -> None:
        self._shop.add_line(self._customer, role, text.encode(errors="replace").decode())

    async def _send_state(self) -> None:
        await self._send(
            {
                "type": "state",
                "customer": self._customer,
                "lines": self._shop.lines_of(self._customer),
                "pending": [] if self._turn else [asdict(each) for each in self._chat.pending],
                "busy": self._turn is not None,
            }
        )

    async def _send(self, data: dict[str, Any]) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # `_serve` finds that the page has gone
            await self._socket.send_json(data)


def _collect_words(event: dict[str, Any], words: dict[str, str]) -> None:
    if event["type"] == "text_delta" and event["depth"] == 0:
        words[event["node"]] = words.get(event["node"], "") + event["text"]
    elif event["type"] == "deltas_discarded":
        words.pop(event["node"], None)
