"""The HTTP server's sessions: their idle timeout, and how many there may be."""

from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from mcp import Client, MCPError

from orchestrator import Agent, ConfigError
from orchestrator.mcp import serve_http
from tests.mcp.mcp_fixtures import Served, Verifier
from tests.mcp.test_mcp_server import bearer, said, serving
from tests.processes import SPIN, assert_guests_killed, guests, no_guests, until

HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


@pytest.fixture
def serve(capfd):
    @asynccontextmanager
    async def serve(agent=Served, **options):
        await no_guests()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: serve_http(agent, port=0, **options))
            yield (await until(lambda: capfd.readouterr().err)).split()[-1]
            tasks.cancel_scope.cancel()

    return serve


class BareClient:
    """A client that keeps no connection open, and leaves without a word."""

    def __init__(self, url, user=None):
        self.url = url
        self.headers = {"Accept": "application/json, text/event-stream"}
        if user:
            self.headers["Authorization"] = f"Bearer valid-{user}"

    async def send(self, verb, **options):
        async with httpx2.AsyncClient(headers=self.headers, timeout=20) as http:
            return await http.request(verb, self.url, **options)

    async def post(self, method, params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return await self.send("POST", json=body)

    async def open(self, hello=HELLO):
        response = await self.post("initialize", hello)
        if response.is_success:
            self.headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
        return response.status_code

    async def run(self, code):
        return (await self.post("tools/call", {"name": "repl", "arguments": {"code": code}})).text


async def test_a_client_that_vanishes_loses_its_process_and_its_place(serve):
    async with serve(session_idle_timeout=0.5, max_sessions=1) as url:
        gone = BareClient(url)
        await gone.open()
        assert "It set f" in await gone.run("function f() end")
        await no_guests()
        assert await BareClient(url).open() == 200


async def test_a_client_whose_session_expired_is_told_once_and_its_code_is_not_run():
    with serving("--session-idle-timeout", "2") as url:
        async with Client(url) as client:
            await said(client, "repl", code="x = 1")
            await no_guests()  # only the expiry ends it
            told = await said(client, "repl", code="y = 2")
            assert told.startswith("failed: Error (session_expired)") and "2 s" in told
            assert await said(client, "repl", code="z = 3") != told
            for name in "xy":
                assert "is not defined" in await said(client, "repl", code=f"{name}()")


async def test_a_session_that_expired_before_it_ran_any_code_just_goes_on(serve):
    async with serve(session_idle_timeout=0.5) as url, Client(url) as early, Client(url) as late:
        await said(late, "repl", code="function f() end")
        await no_guests()
        assert await said(early, "repl", code="1") == "Value: 1"


async def test_a_session_does_not_expire_while_its_snippet_runs(serve):
    async def outlast():
        await anyio.sleep(1)
        return "done"

    class Slow(Agent):
        """You wait."""

        tools = [outlast]

    async with serve(Slow, session_idle_timeout=0.5) as url, Client(url) as client:
        assert await said(client, "repl", code="x = outlast(); return x") == 'Value: "done"'


async def test_an_identity_at_its_cap_is_refused_and_others_are_not(serve):
    async with serve(verifier=Verifier(), max_sessions=3, max_sessions_per_identity=2) as url:
        clients = [BareClient(url, user) for user in ("a", "a", "a", "b", "c")]
        assert [await client.open() for client in clients] == [200, 200, 429, 200, 503]
        assert "Value: 1" in await clients[0].run("1")
        await clients[0].send("DELETE")
        assert_guests_killed()
        assert await clients[2].open() == 200


async def test_only_its_owner_can_close_a_session(serve):
    async with serve(verifier=Verifier()) as url:
        owner, other = BareClient(url, "a"), BareClient(url, "b")
        await owner.open()
        await owner.run("x = 1")
        other.headers["Mcp-Session-Id"] = owner.headers["Mcp-Session-Id"]
        assert (await other.send("DELETE")).status_code == 404
        assert "Value: 1" in await owner.run("x")


@pytest.mark.parametrize("flag", ["--max-sessions", "--max-sessions-per-identity"])
async def test_the_sdks_client_is_told_which_cap_refused_it(flag):
    with serving("--token", "sesame", flag, "1") as url:
        async with bearer(url, "sesame"):
            whose = "your" if "identity" in flag else "its"
            refusal = pytest.RaisesExc(MCPError, match=f"{whose} limit of 1 open")
            with pytest.RaisesGroup(refusal, flatten_subgroups=True, allow_unwrapped=True):
                async with bearer(url, "sesame"):
                    pass


async def test_a_request_that_opens_no_session_holds_a_slot_only_while_it_runs(serve):
    async with serve(max_sessions=1) as url:
        assert (await BareClient(url).post("ping", {})).status_code == 400
        async with Client(url, mode="2026-07-28") as client, anyio.create_task_group() as tasks:
            tasks.start_soon(client.call_tool, "repl", {"code": SPIN["lua"]})
            await until(guests)
            assert await BareClient(url).open() == 503
            tasks.cancel_scope.cancel()
        await no_guests()
        with anyio.fail_after(20):
            while await BareClient(url).open() != 200:
                pass


@pytest.mark.parametrize(
    "name", ["session_idle_timeout", "max_sessions", "max_sessions_per_identity"]
)
async def test_a_limit_on_sessions_must_be_positive(name):
    with pytest.raises(ConfigError, match=rf"serve_http\({name}=0\)"):
        await serve_http(Served, port=0, **{name: 0})
