"""The `orchestrator mcp` command, tested with the MCP SDK's real client."""

import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import anyio
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.mcp import mcp_fixtures
from tests.processes import SPIN, alive, guests, no_guests, until

ARGUMENTS = ["-m", "orchestrator", "mcp", f"{mcp_fixtures.__file__}:Served"]


@contextmanager
def serving(*options):
    command = [sys.executable, *ARGUMENTS, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server.stderr.readline().split()[-1]
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def url():
    with serving() as url:
        assert url.startswith("http://127.0.0.1:")
        yield url


@pytest.fixture(params=["stdio", "http"])
def server(request, url):
    return url if request.param == "http" else mcp_fixtures.python_over_stdio(*ARGUMENTS)


@asynccontextmanager
async def bearer(url, token):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):
        yield client


async def said(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    return ("failed: " if result.is_error else "") + result.content[0].text


async def test_a_client_gets_a_repl_with_the_tools_and_nothing_that_delegates(server):
    async with Client(server) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert [(name, list(tool.input_schema["properties"])) for name, tool in tools.items()] == [
            ("repl", ["code"]),
            ("help", ["name"]),
        ]
        assert (
            await said(client, "repl", code="x = 20")
            == "The snippet returned and printed nothing. It set x."
        )
        assert (
            await said(client, "repl", code="print(whoami()); return x + 1")
            == "Value: 21\nOutput:\nnil\n"
        )
        assert "from the bearer token" in await said(client, "help", name="whoami")
        shown = tools["repl"].description + await said(client, "help")
        assert "whoami: Who is calling." in shown
        for hidden in ("AgentTool", "Helper", "HumanTool"):
            assert hidden not in shown
            assert (await said(client, "help", name=hidden)).startswith("failed: there is no")
            assert "is not defined" in await said(client, "repl", code=f"{hidden}.call()")


async def test_cancelling_a_request_kills_its_snippet(server):
    await no_guests()
    async with Client(server) as client:
        await said(client, "repl", code="kept = 1; function f() end")
        [process] = guests()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.call_tool, "repl", {"code": SPIN["lua"]})
            await until(lambda: process.cpu_times().user > 0.05)
            tasks.cancel_scope.cancel()
        await until(lambda: not alive(process))
        assert await said(client, "repl", code="kept") == "Value: 1"


async def test_each_client_has_its_own_variables_until_it_leaves(url):
    await no_guests()
    async with Client(url) as first, Client(url) as second:
        await said(first, "repl", code="x = 1; function f() end")
        await said(second, "repl", code="x = 2; function f() end")
        assert [await said(c, "repl", code="x") for c in (first, second)] == [
            "Value: 1",
            "Value: 2",
        ]
    await no_guests()


@pytest.mark.parametrize(("header", "status"), [("Origin", 403), ("Host", 421)])
def test_a_foreign_origin_or_host_is_refused(url, header, status):
    name = "http://elsewhere.example" if header == "Origin" else "elsewhere.example"
    assert httpx2.post(url, json={}, headers={header: name}).status_code == status


async def test_a_token_is_required_once_one_is_set():
    with serving("--token", "sesame") as url:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert httpx2.post(url, json={}, headers=headers).status_code == 401
        async with bearer(url, "sesame") as client:
            assert await said(client, "repl", code="whoami()") == 'Value: "token"'


async def test_a_verifiers_identity_reaches_context_and_is_the_rate_limits_key():
    with serving("--verifier", f"{mcp_fixtures.__file__}:Verifier", "--max-evals", "1") as url:
        answers = []
        for user in ("u1", "u2", "u1"):
            async with bearer(url, f"valid-{user}") as client:
                answers.append(await said(client, "repl", code="whoami()"))
    assert answers[:2] == ['Value: "u1"', 'Value: "u2"']
    assert answers[2].startswith("failed: Error (rate_limited)")
