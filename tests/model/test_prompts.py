"""The types that a model is shown are those that are accepted and sent."""

import json
import re
from collections.abc import AsyncIterator
from datetime import date
from typing import Annotated

import jsonschema
import pytest
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

from orchestrator import Agent, Orchestrator, delegate_to, delegation
from orchestrator.testing import code, tool_call
from tests.agents import agent
from tests.provider import Call


class Invoice(BaseModel):
    amount_due: int = Field(alias="amountDue")


async def instructions_of(orc, **members):
    lead = agent("Lead", "done", **members)
    await orc.execute(lead, "go")
    return lead.model.requests[0].instructions


async def test_descriptions_bounds_and_defaults_reach_the_prompt(orc, pick):
    def search(
        query: Annotated[str, Field(description="Words to look for.")],
        limit: int = Field(default=10, ge=1, le=50, description="How many hits."),
        page: int = 1,
    ):
        """Search the catalogue.

        Args:
            page: The first page is 1.
        """

    shown = await instructions_of(orc, tools=[search])
    text, number = pick(("string", "integer"), ("str", "int"))
    assert f"query: {text} (Words to look for.)" in shown
    assert f"limit: {number} (>= 1, <= 50) = 10 (How many hits.)" in shown
    assert "page: The first page is 1." in shown


async def test_the_prompt_names_a_field_as_the_result_does(orc):
    def invoice() -> Invoice:
        return Invoice(amountDue=5)

    shown = await instructions_of(orc, tools=[invoice])
    assert "invoice() -> {amountDue: int" in shown and "amount_due" not in shown
    assert (await orc.eval(agent(tools=[invoice]), "finish(invoice())")).value == {"amountDue": 5}


async def test_a_generator_is_shown_as_the_list_that_it_gives(orc):
    async def days() -> AsyncIterator[date]:
        yield date.today()

    assert re.search(
        r"days\(\) -> list\[str\w* \(date\)\]", await instructions_of(orc, tools=[days])
    )


async def test_an_agent_gets_a_sub_agents_answer_as_the_prompt_shows_it(orc, pick):
    sub = agent("Sub", tool_call("final_result", amountDue=5), returns=Invoice)
    ask = pick("return AgentTool.call(Sub, 'x').value", "AgentTool.call(Sub, 'x').value")
    assert (await orc.eval(agent(agents=[sub]), ask)).value == {"amountDue": 5}
    assert (await orc.execute(sub, "x")).value == Invoice(amountDue=5)


async def test_a_serializer_of_returns_applies_for_an_agent_and_not_for_the_host(orc, pick):
    cents = Annotated[int, PlainSerializer(lambda n: f"${n / 100:.2f}")]
    sub = agent("Sub", code("finish(150)"), returns=cents)
    ask = pick("return AgentTool.call(Sub, 'x').value", "AgentTool.call(Sub, 'x').value")
    assert (await orc.eval(agent(agents=[sub]), ask)).value == "$1.50"
    assert (await orc.execute(sub, "x")).value == 150


async def test_a_model_can_satisfy_a_strict_result(orc):
    class Booking(BaseModel):
        model_config = ConfigDict(strict=True)
        day: date

    lead = agent("Lead", tool_call("final_result", day="2026-01-02"), returns=Booking)
    assert (await orc.execute(lead, "go")).value == Booking(day=date(2026, 1, 2))


NUMBERS = {"type": "array", "items": {"type": "integer"}}


@pytest.mark.parametrize(
    ("returns", "reply", "expected"),
    [
        (list[int], tool_call("final_result", value="[1, 2]"), [1, 2]),
        (NUMBERS, tool_call("final_result", value="[1, 2]"), [1, 2]),
        (dict[str, list[int]], tool_call("final_result", a="[1]"), {"a": [1]}),
        (Invoice, code("""finish('{"amountDue": 5}')"""), Invoice(amountDue=5)),
        (str, tool_call("final_result", value="[1, 2]"), "[1, 2]"),
    ],
)
async def test_an_answer_may_be_json_text_where_text_is_not_valid(orc, returns, reply, expected):
    assert (await orc.execute(agent("Lead", reply, returns=returns), "go")).value == expected


ITEM = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
# Each entry has a schema, a value that fits it, and one that does not.
SCHEMAS = {
    "definitions": (
        {"type": "array", "items": {"$ref": "#/definitions/Item"}, "definitions": {"Item": ITEM}},
        [{"n": 1}],
        [{"n": "x"}],
    ),
    "a list that holds itself": (
        {"type": "array", "items": {"anyOf": [{"type": "integer"}, {"$ref": "#"}]}},
        [1, [2, [3]]],
        [1, {"value": [2]}],
    ),
    "an object that holds itself": (
        {"type": "object", "properties": {"next": {"$ref": "#"}, "n": {"type": "integer"}}},
        {"next": {"n": 1}},
        {"next": {"n": "x"}},
    ),
    "a reference to a property": (
        {"type": "object", "properties": {"a": ITEM, "b": {"$ref": "#/properties/a"}}},
        {"b": {"n": 1}},
        {"b": {}},
    ),
    "a free-form object": ({"type": "object"}, {"anything": [1]}, [1]),
    "free-form objects in a list": (
        {"type": "array", "items": {"type": "object"}},
        [{"a": 1}],
        [1],
    ),
}


def tools_sent(request):
    """Map the name of each native tool in a provider's request to its schema."""
    listed = request.body["tools"]
    tools = [
        t.get("function", t) for each in listed for t in each.get("functionDeclarations", [each])
    ]
    keys = ("parameters", "input_schema", "parameters_json_schema", "parametersJsonSchema")
    return {tool["name"]: next(tool[key] for key in keys if key in tool) for tool in tools}


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS.values(), ids=SCHEMAS)
async def test_the_schema_that_is_sent_means_what_the_users_does(provider, schema, good, bad):
    def arguments(value):
        return value if schema["type"] == "object" else {"value": value}

    provider.reply = lambda request: [Call("final_result", json.dumps(arguments(good)))]
    async with Orchestrator() as orc:
        outcome = await orc.execute(
            type("Lead", (Agent,), {"__doc__": "Hi.", "returns": schema}), "go"
        )
    assert outcome.value == good
    sent = jsonschema.Draft202012Validator(tools_sent(provider.requests[0])["final_result"])
    assert sent.is_valid(arguments(good)) and not sent.is_valid(arguments(bad))


async def test_a_contracts_native_name_is_valid_stable_and_unique():
    class Helper(Agent):
        """Helps."""

        @delegation()
        def größe(self) -> str:
            """Measure."""
            return "measure"

        @delegation()
        def grüße(self) -> str:
            """Greet."""
            return "greet"

        def handle(self, task):
            return task

    def call_each(request):
        return [tool_call(name) for name in request.tools if name != "run_code"]

    listed = [delegate_to(Helper, alias=f"{first}{'x' * 70}") for first in "AB"]
    leads = [agent("Lead", call_each, "done", agents=listed, language="python") for _ in range(2)]
    for lead in leads:
        async with Orchestrator() as orc:
            outcome = await orc.execute(lead, "go")
    names = leads[0].model.requests[0].tools
    assert names == leads[1].model.requests[0].tools and len(set(names)) == 5
    assert all(re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}", name) for name in names)
    called = [node.result for node in outcome.trace.children if node.kind == "agent"]
    assert called == ["measure", "greet"] * 2
