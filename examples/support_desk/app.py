"""The web application: one page, and one WebSocket for each visit to it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from pydantic_ai.models import Model
from shop import Shop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket
from visit import Visit

from orchestrator import Config, Orchestrator

_COOKIE = "customer"
_A_YEAR = 365 * 24 * 3600


def create_app(folder: Path, model: Model | str) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[dict[str, Any]]:
        store = f"sqlite:///{folder / 'agents.db'}"
        async with Orchestrator(Config(model=model), store=store) as orc:
            yield {"orc": orc, "shop": Shop(folder / "shop.db"), "visits": {}}

    return Starlette(routes=[Route("/", page), WebSocketRoute("/chat", chat)], lifespan=lifespan)


async def page(request: Request) -> Response:
    """Serve the page. A browser that is new here becomes a new customer, in place of a login."""
    shop: Shop = request.state.shop
    response = FileResponse(Path(__file__).with_name("page.html"))
    response.headers["Cache-Control"] = "no-store"
    if shop.customer_with(request.cookies.get(_COOKIE)) is None:
        response.set_cookie(_COOKIE, shop.sign_up(), _A_YEAR, httponly=True, samesite="strict")
    return response


async def chat(socket: WebSocket) -> None:
    """The cookie alone decides whose chat this is. The browser never names one."""
    state = socket.state
    customer = state.shop.customer_with(socket.cookies.get(_COOKIE))
    is_our_page = socket.headers.get("origin", "").partition("://")[2] == socket.headers.get("host")
    if customer is None or not is_our_page:
        return await socket.close()
    await socket.accept()
    # A conversation has one owner at a time, so the customer's newest tab takes it over.
    visit = Visit(state.orc, state.shop, customer, socket)
    earlier, state.visits[customer] = state.visits.get(customer), visit
    try:
        await visit.run(after=earlier)
    finally:
        if state.visits.get(customer) is visit:
            del state.visits[customer]
