"""The web application: one page, and one WebSocket for each tab that shows it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import anyio
from pydantic_ai.models import Model
from session import Session
from shop import Shop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from orchestrator import Config, Orchestrator, OrchestratorError

_COOKIE = "customer"
_A_YEAR = 365 * 24 * 3600


def create_app(folder: Path, model: Model | str) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[dict[str, Any]]:
        store, shop = f"sqlite:///{folder / 'agents.db'}", Shop(folder / "shop.db")
        # The orchestrator closes first. A turn that it cuts short can be continued, but one whose
        # task is cancelled is over.
        async with anyio.create_task_group() as tasks:
            async with Orchestrator(Config(model=model), store=store) as orc:
                yield {"orc": orc, "shop": shop, "tasks": tasks, "sessions": WeakValueDictionary()}
            tasks.cancel_scope.cancel()

    return Starlette(routes=[Route("/", page), WebSocketRoute("/chat", chat)], lifespan=lifespan)


async def page(request: Request) -> Response:
    """Serve the page. A browser that is new here becomes a new customer, in place of a login."""
    shop: Shop = request.state.shop
    response = FileResponse(Path(__file__).with_name("page.html"))
    response.headers["Cache-Control"] = "no-store"
    if shop.customer_with(request.cookies.get(_COOKIE)) is None:
        # A "strict" cookie would not come with a link from another site.
        response.set_cookie(_COOKIE, shop.sign_up(), _A_YEAR, httponly=True, samesite="lax")
    return response


async def chat(socket: WebSocket) -> None:
    """The cookie alone decides whose chat this is. The browser never names one."""

    async def send(data: dict[str, Any]) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # its last commands are still to be read
            await socket.send_json(data)

    if socket.headers.get("origin", "").partition("://")[2] != socket.headers.get("host"):
        return await socket.close()
    await socket.accept()
    state = socket.state
    customer = state.shop.customer_with(socket.cookies.get(_COOKIE))
    if customer is None:
        return await send({"type": "problem", "text": "The shop has no record of you."})
    new = Session(state.orc, state.shop, state.tasks, customer)
    session: Session = state.sessions.setdefault(customer, new)
    try:
        async with session.tab(), anyio.create_task_group() as senders:
            senders.start_soon(session.send_states, send)
            senders.start_soon(session.send_events, send)
            async for command in socket.iter_json():
                await session.handle(command)
            senders.cancel_scope.cancel()
    except* OrchestratorError as errors:
        await send({"type": "problem", "text": f"The desk cannot work: {errors.exceptions[0]}"})
