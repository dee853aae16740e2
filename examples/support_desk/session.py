"""One customer's session. The server owns its turns, and the customer's tabs only watch them."""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from agents import Support
from anyio.abc import TaskGroup
from shop import Shop

from orchestrator import Chat, ConfigError, Orchestrator, OrchestratorError, Stream
from orchestrator.events import Delta, DeltasDiscarded, ModelEnded, TextDelta

Send = Callable[[dict[str, Any]], Awaitable[None]]

_MAX_MESSAGE_LENGTH = 4000
_SECONDS_FOR_AN_OLD_SERVER_TO_END = 10


class Session:
    _chat: Chat

    def __init__(self, orc: Orchestrator, shop: Shop, tasks: TaskGroup, customer: int) -> None:
        self._orc = orc
        self._shop = shop
        self._tasks = tasks
        self._customer = customer
        self._lock = anyio.Lock()
        """Keeps commands in order, and apart from opening and closing the chat."""
        self._changed = anyio.Event()
        self._is_open = False
        self._tabs = 0
        self._followers = 0
        """How many of the server's tasks are following a turn."""
        self._stopped: Chat | None = None
        """The last chat that the Stop button ended."""

    @asynccontextmanager
    async def tab(self) -> AsyncIterator[None]:
        """Keep the chat open for a tab."""
        self._tabs += 1
        try:
            async with self._lock:
                await self._open()
            yield
        finally:
            self._tabs -= 1
            self._tasks.start_soon(self._close_if_unused)

    async def send_states(self, send: Send) -> None:
        while True:
            changed = self._changed
            await send(self._state())
            await changed.wait()

    async def send_events(self, send: Send) -> None:
        while True:
            changed = self._changed
            if self._followers:
                with suppress(OrchestratorError):  # `_follow` reports a turn's error
                    async with self._chat.watch() as stream:
                        async for event in stream:
                            await send(event.to_dict())
            await changed.wait()

    async def handle(self, command: object) -> None:
        async with self._lock:
            await self._open()
            chat, pending = self._chat, [request["id"] for request in self._pending()]
            match command:
                case {"type": "message", "text": str(text)} if text.strip():
                    text = text[:_MAX_MESSAGE_LENGTH]
                    await chat.steer(text)  # unlike `call`, this denies no refund that waits
                    self._shop.write_line(self._customer, "customer", text)
                    if not chat.pending:
                        self._follow(chat.watch())
                case {"type": "approve", "id": id} if id in pending:
                    self._follow(Stream(chat.approve, id), is_decision=True)
                case {"type": "deny", "id": id} if id in pending:
                    self._follow(Stream(chat.deny, id), is_decision=True)
                case {"type": "stop"} if self._followers:
                    self._stopped, self._is_open = chat, False
                    await chat.stop()  # this ends the turn with its whole tree, and the `Chat` too
                    await self._open()
        self._notify()

    async def _open(self) -> None:
        if not self._is_open:
            self._chat, self._is_open = await self._resume_or_start(), True
            if self._chat.can_continue:  # the server stopped in the middle of a turn
                self._follow(Stream(self._chat.continue_turn))

    async def _resume_or_start(self) -> Chat:
        context, problem = {"customer": self._customer, "shop": self._shop}, None
        if id := self._shop.chat_of(self._customer):
            try:
                wait = _SECONDS_FOR_AN_OLD_SERVER_TO_END
                return await self._orc.resume(Support, id, context=context, wait=wait)
            except ConfigError as error:
                problem = error
        chat = await self._orc.start(Support, context=context)
        self._shop.set_chat(self._customer, chat.id)
        if problem:
            self._note(f"The agent has lost the chat above, and starts anew: {problem}")
        return chat

    async def _close_if_unused(self) -> None:
        async with self._lock:
            if self._is_open and not (self._tabs or self._followers):
                self._is_open = False
                await self._chat.stop()  # a refund that waits stays pending in the store

    def _follow(self, stream: Stream, is_decision: bool = False) -> None:
        """Record a turn, and those that `steer` begins after it, in a task that outlives tabs."""
        chat, orders = self._chat, self._shop.orders_of(self._customer)

        async def follow(stream: Stream) -> None:
            try:
                while await self._record(chat, stream):
                    stream = chat.watch()
            except OrchestratorError as error:
                self._note(f"The agent cannot answer: {error}")
            if is_decision and self._shop.orders_of(self._customer) == orders:
                self._note("Nothing was paid.")
            self._followers -= 1
            self._notify()
            await self._close_if_unused()

        self._followers += 1
        self._tasks.start_soon(follow, stream)

    async def _record(self, chat: Chat, stream: Stream) -> bool:
        """Write a turn's lines, and return whether another turn may come after it.

        Each line has its node's id as its key, so it does no harm to record a turn twice.
        """
        words, had_events = defaultdict[str, str](str), False
        async with stream:
            async for event in stream:
                id, had_events = event.node.id, True
                if isinstance(event, TextDelta) and event.depth == 0:
                    words[id] += event.text
                elif isinstance(event, DeltasDiscarded) and words.pop(id, ""):
                    self._shop.write_line(self._customer, "agent", "", id)
                elif isinstance(event, ModelEnded) and event.node.status == "ok" and id in words:
                    self._shop.write_line(self._customer, "agent", words[id], id)
                if not isinstance(event, Delta):
                    self._notify()
        outcome = stream.outcome
        key = outcome.trace.id if outcome.trace else None
        if outcome.ok:
            if had_events and str(outcome.value).strip() not in "".join(words.values()):
                self._shop.write_line(self._customer, "agent", str(outcome.value), key)  # `finish`
        elif chat is self._stopped:
            for id, text in words.items():
                self._shop.write_line(self._customer, "agent", text, id)
            self._note("Stopped.", key)
            return False
        elif outcome.reason.error == "stopped":  # by a shutdown, and the next server continues it
            return False
        elif not outcome.pending:
            self._note(f"The agent cannot answer: {outcome.reason.message}", key)
        return had_events

    def _note(self, text: str, key: str | None = None) -> None:
        self._shop.write_line(self._customer, "note", text, key)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    def _state(self) -> dict[str, Any]:
        return {
            "type": "state",
            "customer": self._customer,
            "lines": self._shop.lines_of(self._customer),
            "pending": self._pending(),
            "unread": len(self._chat.steering),
            "busy": self._followers > 0,
        }

    def _pending(self) -> list[dict[str, Any]]:
        """List the refunds that wait. The shop names each item, so that a model cannot."""
        items = {order["id"]: order["item"] for order in self._shop.orders_of(self._customer)}
        return [
            {"id": request.id, "item": items.get(request.arguments["order"]), **request.arguments}
            for request in ([] if self._followers else self._chat.pending)
        ]
