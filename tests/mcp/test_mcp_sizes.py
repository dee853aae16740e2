"""Whatever size an MCP peer or a snippet chooses, the host's other tasks go on running."""

import json
import socket
from typing import Annotated

import anyio
import pytest
from mcp.server import MCPServer
from pydantic import Field

from orchestrator import ConfigError, Orchestrator
from orchestrator._mcp.http_server import serve_app
from orchestrator.mcp import MCPTools
from tests.agents import agent
from tests.mcp.scripted_server import ScriptedServer, record, text
from tests.mcp.test_mcp_sessions import HELLO, BareClient, serve  # noqa: F401  (a fixture)
from tests.stalls import bounded_work

INTEGER = {"type": "integer"}


@pytest.fixture
async def orc():
    async with Orchestrator() as orc:
        yield orc


@pytest.fixture(scope="module", autouse=True)
def imported():
    """The first connection and the first prompt import much, which these tests must not measure."""

    async def use_a_server():
        with ScriptedServer() as server:
            server.add("f")
            async with Orchestrator() as orc:
                await server.prompt(orc)
                await orc.eval(server.agent(), "S.f()")

    anyio.run(use_a_server)


def fields(count, schema=INTEGER):
    return {f"p{n}": schema for n in range(count)}


def doubling(keyword, levels=40):
    """A small schema that refers to its last level in 2 ** `levels` ways."""
    levels = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return record({"a": {"$ref": "#/$defs/d0"}}, **{"$defs": levels | {f"d{len(levels)}": INTEGER}})


SCHEMAS = {
    "many required fields": record(fields(5000), required=list(fields(5000))),
    "branches that share many fields": record(fields(2000), anyOf=[record({})] * 2000),
    "a union that holds itself": record(fields(500), anyOf=[{"$ref": "#"}] * 2),
    "a long enum that is used often": record(
        fields(3000, {"$ref": "#/$defs/E"}), **{"$defs": {"E": {"enum": list(range(20_000))}}}
    ),
    "a long description that is used often": record(
        fields(3000, {"$ref": "#/$defs/E"}),
        **{"$defs": {"E": record({"a": {"description": "x" * 1_000_000}})}},
    ),
    "references that are searched for": record(
        {f"r{n}": {"$ref": f"#gone{n}"} for n in range(3)} | fields(5000)
    ),
}


@pytest.mark.parametrize("name", SCHEMAS)
async def test_a_large_schema_is_shown_briefly_and_its_arguments_are_checked(scripted, orc, name):
    scripted.add("f", inputSchema=SCHEMAS[name], outputSchema=SCHEMAS[name])
    async with bounded_work():
        prompt = await scripted.prompt(orc)
        outcome = await orc.eval(scripted.agent(), "S.f{x = 1}")
    assert "S.f{" in prompt and "p0" in prompt and len(prompt) < 3_000_000
    if name == "many required fields":
        assert "p0: Field required" in outcome.reason.message and scripted.calls == []
    else:
        # A table that names no parameter is taken for the first one, if that is a record.
        is_first = name == "a long description that is used often"
        sent = {"p0": {"x": 1}} if is_first else {"x": 1}
        assert outcome.unwrap() == "ok" and scripted.calls == [("f", sent)]


@pytest.mark.parametrize("keyword", ["allOf", "anyOf"])
async def test_a_check_that_would_take_years_ends_at_the_snippets_deadline(scripted, orc, keyword):
    scripted.add("f", inputSchema=doubling(keyword))
    async with bounded_work():
        outcome = await orc.eval(scripted.agent(sandbox_timeout=1), "S.f{a = true}")
    assert outcome.reason.error == "timeout" and scripted.calls == []


@pytest.mark.parametrize("schema", [{"$ref": "#"}, {"anyOf": [INTEGER, {"$ref": "#"}]}])
async def test_arguments_that_cannot_be_checked_are_left_to_the_server(scripted, orc, schema):
    scripted.add("f", inputSchema=schema)
    (await orc.eval(scripted.agent(), "S.f{a = 1}")).unwrap()
    assert scripted.calls == [("f", {"a": 1})]


async def test_a_schema_past_the_limit_is_ignored_and_its_tool_is_kept(scripted, orc, caplog):
    scripted.add("f", inputSchema=record(fields(30_000)), description="Kept.")
    assert "S.f{}\n    Kept." in await scripted.prompt(orc)
    assert "The inputSchema of the MCP tool f is too large" in caplog.text


@pytest.mark.parametrize("tool_docs", ["full", "on_demand"])
@pytest.mark.parametrize("filler", ["\n", "a-", "a\n"])
async def test_long_descriptions_keep_their_ends(scripted, orc, filler, tool_docs):
    scripted.instructions = filler * 1_000_000 + "Be brief."
    scripted.add("f", description=scripted.instructions)
    async with bounded_work():
        prompt = await scripted.prompt(orc, tool_docs=tool_docs)
    assert "Be brief." in prompt and len(prompt) < 1_000_000


async def test_a_description_loses_its_margin_and_keeps_its_own_indentation(scripted, orc):
    scripted.add("f", description="Sells things.\n\n      Rules:\n        Be brief.\n      ")
    assert "\n    Sells things.\n\n    Rules:\n      Be brief.\n" in await scripted.prompt(orc)


async def test_many_tools_whose_names_collide_are_named_and_searched(scripted, orc):
    for n in range(1500):
        scripted.add(f"look_up_the_weather_in_{chr(0x4E00 + n)}")
        scripted.add(f"look_up_the_weather_in_{n}")
    script = "S.look_up_the_weather_in___(); help('S.look_up_the_waether_in_77')"
    async with bounded_work():
        outcome = await orc.eval(scripted.agent(tool_docs="on_demand"), script)
    assert "Did you mean 'S.look_up_the_weather_in_77'?" in outcome.reason.message
    assert scripted.calls == [("look_up_the_weather_in_\u4e01", {})]


async def test_a_long_list_of_tools_is_read(scripted, orc):
    for n in range(1000):
        scripted.add(f"f{n}", inputSchema=record(fields(15)))
    async with bounded_work():
        assert "S.f999{p0?: integer" in await scripted.prompt(orc)


async def test_a_tool_that_wants_an_argument_in_a_header_gets_it():
    server = MCPServer("regions", log_level="CRITICAL")

    @server.tool()
    def where(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        return region

    @server.tool()
    def plain() -> str:
        return "!"

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        app = server.streamable_http_app()
        async with server.session_manager.run(), anyio.create_task_group() as tasks:
            tasks.start_soon(serve_app, app, listener)
            async with Orchestrator() as orc:
                # The server refuses a call whose header is missing.
                outcome = await orc.eval(
                    agent(tools=[MCPTools("S", url)]), "S.where('eu') .. S.plain()"
                )
            tasks.cancel_scope.cancel()
    assert outcome.unwrap() == "eu!"


async def test_a_server_with_too_many_tools_is_refused(scripted, orc):
    for n in range(5001):
        scripted.add(f"f{n}")
    with pytest.raises(ConfigError, match="lists more than 5,000 tools"):
        await orc.eval(scripted.agent(), "1")


async def test_large_arguments_are_checked_and_sent(scripted, orc):
    scripted.add("f", inputSchema=record({"rows": {"items": record({"id": INTEGER})}}))
    script = "S.f(rows=[{'id': n} for n in range(25_000)])"
    async with bounded_work():
        (await orc.eval(scripted.agent(), script, language="python")).unwrap()
    assert scripted.calls == [("f", {"rows": [{"id": n} for n in range(25_000)]})]


@pytest.mark.parametrize(
    "value", ["[0.1] * 500_000", "'é' * 11_000_000", "[10**4000] * 1000", "str([1] * 200_000)"]
)
async def test_arguments_past_the_limit_are_not_sent(scripted, orc, value):
    scripted.add("f", inputSchema=record({"a": {"type": "array"}}))
    async with bounded_work():
        outcome = await orc.eval(scripted.agent(), f"S.f(a={value})", language="python")
    assert "the limit is 100,000" in outcome.reason.message and scripted.calls == []


async def test_the_limit_on_arguments_can_be_lifted(scripted, orc):
    scripted.add("f")
    Lead = agent(tools=[MCPTools("S", scripted.url, max_argument_size=None)])
    (await orc.eval(Lead, "S.f(a=[0] * 150_000)", language="python")).unwrap()
    assert scripted.calls == [("f", {"a": [0] * 150_000})]


async def test_keys_that_json_would_merge_are_refused(scripted, orc):
    scripted.add("f")
    outcome = await orc.eval(scripted.agent(), "S.f{a = {[1] = 1, ['1'] = 2}}")
    assert "two keys of a map are the same" in outcome.reason.message and scripted.calls == []


ROWS = [{"id": n} for n in range(15_000)]
RESULTS = {
    "a block for each item": {
        "content": [text(json.dumps(row)) for row in ROWS],
        "structuredContent": {"result": ROWS},
    },
    "one block that repeats it all": {
        "content": [text(json.dumps(ROWS))],
        "structuredContent": {"result": ROWS},
    },
    "links": {"content": [{"type": "resource_link", "name": "a", "uri": "a:b"}] * len(ROWS)},
    "malformed blocks": {"content": ROWS},
}


@pytest.mark.parametrize("reply", RESULTS.values(), ids=RESULTS)
async def test_a_long_result_arrives_whole(scripted, orc, reply):
    scripted.add("f", reply, outputSchema=record({"result": {"type": "array"}}))
    async with bounded_work():
        outcome = await orc.eval(scripted.agent(), "#S.f()")
    assert outcome.unwrap() == len(ROWS)


async def test_a_result_with_too_many_blocks_is_refused(scripted, orc):
    scripted.add("f", {"content": [text("")] * 40_001})
    assert "more than 40,000 blocks" in (await orc.eval(scripted.agent(), "S.f()")).reason.message


async def test_our_server_refuses_a_request_that_is_slow_to_read(serve):  # noqa: F811
    icons = {"clientInfo": HELLO["clientInfo"] | {"icons": [{"src": ""}] * 20_000}}
    async with serve() as url:
        client = BareClient(url)
        assert await client.open(HELLO | icons) == 413
        after_a_backslash = {"capabilities": {"experimental": {"a\\": {"b": [0] * 10_000}}}}
        assert await client.open(HELLO | after_a_backslash) == 413
        assert await client.open() == 200
        async with bounded_work():
            assert "Value: 1" in await client.run("return 1 --" + '",[\x01' * 60_000)
            assert "limit" in await client.run("\x01" * 325_000)
        assert (await client.post("ping", {"a": "x" * 2_200_000})).status_code == 413
