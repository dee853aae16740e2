"""The `orchestrator mcp` command, tested with the MCP SDK's real client."""

import base64
import json
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
import httpx2
import psutil
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from orchestrator import ConfigError
from orchestrator.mcp import serve_http
from tests import preloaded
from tests.agents import REPLACED
from tests.mcp import mcp_fixtures
from tests.processes import SPIN, alive, guests, no_guests, until

ARGUMENTS = ["-m", "orchestrator", "mcp", f"{mcp_fixtures.__file__}:Served"]
VERIFIER = ["--verifier", f"{mcp_fixtures.__file__}:Verifier"]
WELL_KNOWN = "/.well-known/oauth-protected-resource"


def started(*options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return preloaded.Popen([sys.executable, *ARGUMENTS, *options], **pipes)


@contextmanager
def serving(*options):
    with started("--port", "0", *options) as server:
        yield server.stderr.readline().split()[-1]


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


async def test_a_clients_snippet_with_a_sure_mistake_does_not_run(server):
    async with Client(server) as client:
        told = await said(client, "repl", code="print(whoami())\nwhoami(1)")
    assert told.startswith("failed: Error (mistake): None of the code was run")
    assert "line 2: bad call to whoami" in told and "Output" not in told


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
        assert await said(client, "repl", code="kept") == f"{REPLACED}\nValue: 1"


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
    with serving(*VERIFIER, "--max-evals", "1") as url:
        answers = []
        for user in ("u1", "u2", "u1"):
            async with bearer(url, f"valid-{user}") as client:
                answers.append(await said(client, "repl", code="whoami()"))
    assert answers[:2] == ['Value: "u1"', 'Value: "u2"']
    assert answers[2].startswith("failed: Error (rate_limited)")


def test_with_a_verifier_a_refusal_points_to_metadata_for_the_url_that_the_client_used():
    with serving(*VERIFIER, "--allow-host", "tools.example") as url:
        own = url.removesuffix("/mcp")
        proxied = {"Host": "tools.example", "X-Forwarded-Proto": "https"}
        for origin, headers in ((own, {}), ("https://tools.example", proxied)):
            challenge = httpx2.post(url, json={}, headers=headers).headers["WWW-Authenticate"]
            assert challenge.endswith(f', resource_metadata="{origin}{WELL_KNOWN}/mcp"')
            for path in (WELL_KNOWN, f"{WELL_KNOWN}/mcp"):
                metadata = httpx2.get(own + path, headers=headers).json()
                assert metadata["resource"] == f"{origin}/mcp"
                assert metadata["authorization_servers"] == [origin]
        assert httpx2.get(own + WELL_KNOWN, headers={"Host": "other.example"}).status_code == 421


def test_the_metadata_names_the_issuer_and_the_public_url():
    issuer, public = "https://login.example", "https://tools.example/lead/mcp"
    with serving(*VERIFIER, "--issuer", issuer, "--public-url", public) as url:
        refusal = httpx2.post(url, json={}, headers={"Host": "tools.example"})
        assert (
            f'"https://tools.example{WELL_KNOWN}/lead/mcp"' in refusal.headers["WWW-Authenticate"]
        )
        metadata = httpx2.get(url.replace("/mcp", f"{WELL_KNOWN}/lead/mcp")).json()
    assert (metadata["resource"], metadata["authorization_servers"]) == (public, [issuer])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"issuer": "https://login.example"}, "give a verifier"),
        ({"issuer": "login", "verifier": mcp_fixtures.Verifier()}, "'login' is not an http"),
    ],
)
async def test_an_issuer_needs_a_verifier_and_must_be_a_url(options, message):
    with pytest.raises(ConfigError, match=message):
        await serve_http(mcp_fixtures.Served, port=0, **options)


@pytest.mark.parametrize("mode", ["auto", "2026-07-28"])
async def test_a_client_is_told_that_its_variables_last_only_if_they_do(server, mode):
    lasts = mode == "auto" or not isinstance(server, str)
    async with Client(server, mode=mode) as client:
        description = (await client.list_tools()).tools[0].description
        assert ("variables last" in description) == lasts
        assert ("variables are gone" in await said(client, "repl", code="x = 1")) != lasts
        assert (await said(client, "repl", code="x") == "Value: 1") == lasts


@asynccontextmanager
async def a_snippet_running(url, mode, root=None):
    """Give the process of a snippet that a client is waiting for. That client must get an error."""

    async def call():
        with suppress(MCPError):
            assert (await client.call_tool("repl", {"code": SPIN["lua"]})).is_error

    async with Client(url, mode=mode) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        yield await until(lambda: spinning(root))


def spinning(root):
    return next((each for each in guests(root) if each.cpu_times().user > 0.05), None)


@pytest.mark.parametrize("mode", ["auto", "2026-07-28"])
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
async def test_a_signal_stops_the_http_server_and_its_snippets_silently(mode, sent, status):
    with started("--port", "0") as server:
        url = server.stderr.readline().split()[-1]
        async with a_snippet_running(url, mode, psutil.Process(server.pid)) as guest:
            server.send_signal(sent)
            await until(lambda: server.poll() is not None and not alive(guest))
        assert (server.returncode, server.stderr.read()) == (status, "")


@pytest.mark.parametrize("mode", ["auto", "2026-07-28"])
async def test_cancelling_serve_http_ends_its_snippets_and_logs_no_error(mode, capfd, caplog):
    await no_guests()
    async with anyio.create_task_group() as tasks:
        scope = anyio.CancelScope()

        async def serve():
            with scope:
                await serve_http(mcp_fixtures.Served, port=0)

        tasks.start_soon(serve)
        url = (await until(lambda: capfd.readouterr().err)).split()[-1]
        async with a_snippet_running(url, mode):
            scope.cancel()
    assert not guests() and capfd.readouterr().err == ""
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (0, 0)])
async def test_a_signal_or_the_end_of_input_stops_the_stdio_server_silently(sent, status):
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    spin = {"name": "repl", "arguments": {"code": SPIN["lua"]}}
    with started() as server:
        for n, (method, params) in enumerate([("initialize", hello), ("tools/call", spin)]):
            request = {"jsonrpc": "2.0", "id": n, "method": method, "params": params}
            print(json.dumps(request), file=server.stdin, flush=True)
        guest = await until(lambda: spinning(psutil.Process(server.pid)))
        if sent:
            server.send_signal(sent)
        else:
            server.stdin.close()
        await until(lambda: server.poll() is not None and not alive(guest))
        assert (server.returncode, server.stderr.read()) == (status, "")


def test_a_client_that_leaves_before_its_answer_stops_the_stdio_server_silently():
    with started() as server:
        server.stdout.close()
        print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"}), file=server.stdin)
        server.stdin.close()
        assert (server.wait(20), server.stderr.read()) == (0, "")


async def test_a_snippets_images_are_image_content(server):
    async with Client(server) as client:
        snippet = r"show('\x89PNG\r\n\x1a\none') return '\xff\xd8\xfftwo'"
        told, *images = (await client.call_tool("repl", {"code": snippet})).content
    assert told.text == 'Value: "<image/jpeg, 6 bytes>"\nImages shown: 2.'
    assert [(each.type, each.mime_type, base64.b64decode(each.data)) for each in images] == [
        ("image", "image/png", b"\x89PNG\r\n\x1a\none"),
        ("image", "image/jpeg", b"\xff\xd8\xfftwo"),
    ]


async def test_a_snippets_recording_is_audio_content_and_its_document_is_a_resource(server):
    async with Client(server) as client:
        snippet = r"show('RIFF\xff\0\0\0WAVE') show('%PDF-1.7\xff')"
        _, audio, document = (await client.call_tool("repl", {"code": snippet})).content
    assert (audio.type, audio.mime_type) == ("audio", "audio/wav")
    assert base64.b64decode(document.resource.blob) == b"%PDF-1.7\xff"
