"""What a snippet and a model get of an MCP tool's result."""

import base64
import datetime

import pytest
from mcp.server import MCPServer
from pydantic import BaseModel

from orchestrator import Orchestrator
from orchestrator.mcp import MCPTools
from orchestrator.testing import ScriptedModel, code
from tests.agents import agent
from tests.images import block, data_of, png
from tests.mcp.scripted_server import record, text

IMAGE = {"type": "image", "data": "aGk=", "mimeType": "image/png"}
PLAIN_IMAGE = {"type": "image", "data": "aGk=", "mime_type": "image/png"}
WRAPPER = record({"result": {}})
COUNTS = {"type": "object", "additionalProperties": {"type": "integer"}}


def result(structured, *blocks, **fields):
    return {"content": list(blocks), "structuredContent": structured, **fields}


async def called(server, reply, **definition):
    server.add("f", reply, **definition)
    async with Orchestrator() as orc:
        return await orc.eval(server.agent(), "S.f()", language="python")


def output_of(outcome):
    return outcome.trace.children[0].output


async def test_a_snippet_reads_both_the_structured_result_and_the_text(scripted, orc, pick):
    scripted.add("read", result({"file": "a.txt"}, text("Dear all")))
    script = pick(
        "r = S.read() return {r.file, r._content}", "r = S.read(); [r['file'], r['_content']]"
    )
    assert (await orc.eval(scripted.agent(), script)).unwrap() == ["a.txt", "Dear all"]


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        (result({"n": 1}, text('{\n  "n": 1.0\n}')), {"n": 1}),
        (result({"body": "Hello"}, text("Hello")), {"body": "Hello"}),
        (result({"ids": [1, 2]}, text("[1,2]")), {"ids": [1, 2]}),
        (result({"n": 1}, text('{"n": 1}'), text("Stale")), {"n": 1, "_content": "Stale"}),
        (result({"n": 1}, text('{"n": 1, "m": 2}')), {"n": 1, "_content": '{"n": 1, "m": 2}'}),
        (result({"n": 1}, text("A"), IMAGE), {"n": 1, "_content": ["A", PLAIN_IMAGE]}),
        (result({"_content": 1}, text("A")), {"_content": 1, "__content": "A"}),
        (result({}, text("A")), {"_content": "A"}),
        ({"content": [text("A"), IMAGE]}, ["A", PLAIN_IMAGE]),
        ({"content": []}, None),
    ],
)
async def test_only_content_that_repeats_the_structured_result_is_left_out(scripted, reply, value):
    outcome = await called(scripted, reply)
    assert (outcome.unwrap(), output_of(outcome)) == (value, "")


@pytest.mark.parametrize(
    ("schema", "reply", "value", "said"),
    [
        (WRAPPER, result({"result": 4}, text("Stale")), 4, "Stale"),
        (WRAPPER, result({"result": [1, 2]}, text("Page 1 of 9")), [1, 2], "Page 1 of 9"),
        (WRAPPER, result({"result": 4, "unit": "kg"}), 4, '{"unit": "kg"}'),
        (WRAPPER, result({}, text("No match")), None, "No match"),
        (COUNTS, result({"bolt": 4}, text("Stale")), {"bolt": 4}, "Stale"),
    ],
)
async def test_a_value_with_no_room_for_a_field_stays_as_it_is_and_the_rest_is_printed(
    scripted, schema, reply, value, said
):
    outcome = await called(scripted, reply, outputSchema=schema)
    assert (outcome.unwrap(), output_of(outcome)) == (value, f"S.f also said: {said}\n")


async def test_the_model_reads_what_a_tool_said_beside_a_number(scripted, orc):
    scripted.add("f", result({"result": 4}, text("Stale")), outputSchema=WRAPPER)
    model = ScriptedModel(code("print(S.f() + 1)"), "done")
    await orc.execute(scripted.agent(), "go", model=model)
    assert model.requests[1].last == "Output:\n> S.f also said: Stale\n> 5\n"


async def test_what_tools_say_in_one_snippet_is_bounded(scripted):
    scripted.add("f", result({"result": 4}, text("x" * 60_000)), outputSchema=WRAPPER)
    async with Orchestrator() as orc:
        output = output_of(await orc.eval(scripted.agent(), "for i = 1, 9 do S.f() end"))
    assert len(output) < 200_000 and output.endswith("is left out.)\n")


class Part(BaseModel):
    name: str
    count: int = 1


@pytest.mark.parametrize(
    ("hint", "returned", "value"),
    [
        (str, "4", "4"),
        (float, 4, 4.0),
        (bool, False, False),
        (int | None, None, None),
        (list[str], [], []),
        (list[list[int | None]], [[1, None], [2]], [[1, None], [2]]),
        (list[Part], [{"name": "a"}, Part(name="b")], [{"name": n, "count": 1} for n in "ab"]),
        (dict[int, str], {1: "a"}, {"1": "a"}),
        (list[datetime.date], [datetime.date(2030, 1, 2)], ["2030-01-02"]),
    ],
)
async def test_the_text_that_the_sdk_adds_to_every_result_is_left_out(hint, returned, value):
    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool()
    def f() -> hint:
        return returned

    async with Orchestrator() as orc:
        outcome = await orc.eval(agent(tools=[MCPTools("S", server)]), "S.f()", language="python")
    assert (outcome.unwrap(), output_of(outcome)) == (value, "")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (result({"retry_in": 9}, text("Busy."), isError=True), 'Busy. {"retry_in": 9}'),
        (result({"why": "quota"}, isError=True), 'ToolError: {"why": "quota"}'),
        (result({"a": 1}, text('{"a":1}'), isError=True), 'ToolError: {"a": 1}'),
        ({"content": [], "isError": True}, "the tool failed, and gave no reason"),
        ({"error": {"code": -32602, "message": "Bad.", "data": ["id"]}}, 'Bad. ["id"]'),
        ({"error": {"code": -32000, "message": "Bad.", "data": "Disk full"}}, "Bad. Disk full"),
    ],
)
async def test_an_error_keeps_its_details(scripted, reply, message):
    assert (await called(scripted, reply)).reason.message.endswith(message)


@pytest.mark.parametrize(
    ("reply", "field", "value"),
    [
        (result({"a": "é"}), {"type": "string", "pattern": r"^\p{L}$"}, {"a": "é"}),
        (result({"a": None}), {"type": "array"}, {"a": None}),
        ({"content": [text("Only text")]}, {}, "Only text"),
        ({"structuredContent": {"a": 1}}, {}, {"a": 1}),
        ({"content": None, "structuredContent": {"a": 1}}, {}, {"a": 1}),
        (result([1, 2], text("Two")), {}, ["Two", "[1, 2]"]),
        ({"content": [text("A"), {"type": "table"}]}, {}, ["A", '{"type": "table"}']),
        ({"content": "Bare"}, {}, "Bare"),
    ],
)
async def test_a_result_arrives_even_if_it_or_its_schema_is_odd(scripted, reply, field, value):
    assert (await called(scripted, reply, outputSchema=record({"a": field}))).unwrap() == value


@pytest.mark.parametrize(
    "reply",
    [
        {"content": [block(png())]},
        {"content": [text("A"), block(png())]},
        result({"n": 1}, block(png())),
        result({"result": 4}, block(png())),
    ],
    ids=["alone", "with text", "with a record", "with a number"],
)
async def test_a_servers_image_reaches_the_model_as_an_image(scripted, orc, reply):
    wrapped = "result" in reply.get("structuredContent", {})
    scripted.add("f", reply, **({"outputSchema": WRAPPER} if wrapped else {}))
    model = ScriptedModel(code("S.f()"), "done")
    outcome = await orc.execute(scripted.agent(), "go", model=model)
    told, image = model.requests[1].messages[-1].parts[0].content
    assert [image.data] == data_of(outcome) == [png()] and "iVBOR" not in told


async def test_an_image_in_an_error_is_described_and_not_written_out(scripted):
    outcome = await called(scripted, {"content": [text("No."), block(png())], "isError": True})
    assert "No. " in outcome.reason.message and "<image/png, 100 bytes>" in outcome.reason.message


async def test_a_servers_recording_and_document_reach_the_model_as_media(scripted, orc):
    wav, pdf = b"RIFF\xff\0\0\0WAVE", b"%PDF-1.7\n\xff"
    audio = {"type": "audio", "data": base64.b64encode(wav).decode(), "mimeType": "audio/wav"}
    resource = {"uri": "file:///a.pdf", "blob": base64.b64encode(pdf).decode()}
    scripted.add("f", {"content": [audio, {"type": "resource", "resource": resource}]})
    model = ScriptedModel(code("S.f()"), "done")
    await orc.execute(scripted.agent(), "go", model=model)
    told, *media = model.requests[1].messages[-1].parts[0].content
    assert [each.data for each in media] == [wav, pdf] and resource["blob"] not in told
