"""With `tool_docs="on_demand"`, `help` searches, and the prompt stays small."""

import itertools

import pytest

from orchestrator import tool
from orchestrator.testing import code
from tests.agents import agent
from tests.stalls import bounded_work

THINGS = "invoice customer order shipment coupon warehouse ticket policy refund supplier".split()  # noqa: SIM905
PARTS = ",address,note,attachment,tag,history,owner,status,reminder,comment".split(",")  # noqa: SIM905
VERBS = ["create", "get", "list", "update", "delete"]


def named(name, description):
    return tool(lambda id: name, name=name, description=description)


def many():
    """Return 500 tools whose names differ in only one word."""
    words = [[*filter(None, each)] for each in itertools.product(VERBS, THINGS, PARTS)]
    return [named("_".join(each), f"{' '.join(each)}.\n\nIt needs an id.") for each in words]


def in_namespaces(tools, count):
    groups = [tools[start::count] for start in range(count)]
    return [
        type(f"Api{n}", (), {each(0): staticmethod(each) for each in group})()
        for n, group in enumerate(groups)
    ]


async def helped(orc, tools, query):
    outcome = await orc.eval(
        agent(tools=tools, tool_docs="on_demand"), "help(q)", inputs={"q": query}
    )
    return outcome.value or outcome.reason.message


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("delete an invoice", "delete_invoice"),
        ("remove a tag from the policies", "delete_policy_tag"),
        ("Listing CUSTOMERS", "list_customer"),
        ("change where a shipment goes: its address", "update_shipment_address"),
        ("new ware attach", "create_warehouse_attachment"),
        ("weather", "fetchHTTPForecast"),
        ("http forecast", "fetchHTTPForecast"),
        ("天气", "fetchHTTPForecast"),
    ],
)
async def test_the_best_match_comes_first_with_its_arguments(orc, query, best):
    answer = await helped(
        orc, [*many(), named("fetchHTTPForecast", "The weather. 查询天气")], query
    )
    assert answer.startswith(f"{best}(id")


async def test_a_model_finds_and_calls_one_of_500_tools(orc):
    def call_the_first(request):
        name = next(word for word in request.last.replace("(", " ").split() if "_" in word)
        return code(f"finish({name}(1))")

    replies = code("print(help('owner of a ticket, fetch'))"), call_the_first
    lead = agent("Lead", *replies, tools=many(), tool_docs="on_demand")
    assert (await orc.execute(lead, "go")).value == "get_ticket_owner"
    assert len(lead.model.requests[0].instructions) < 2000
    assert "warehouse" in lead.model.requests[0].instructions


@pytest.mark.parametrize(
    ("count", "namespaces", "expected"),
    [
        (20, 0, "create_invoice_note: create invoice note."),
        (250, 0, "create_invoice, create_invoice_address, "),
        (250, 2, "In Api1: create_coupon_address, "),
        (500, 2, "Api1 has 250, about: "),
        (500, 500, "There are 500 functions"),
    ],
)
async def test_the_prompt_says_as_much_as_fits(orc, count, namespaces, expected):
    tools = in_namespaces(many()[:count], namespaces) if namespaces else many()[:count]
    lead = agent("Lead", lambda request: request.instructions, tools=tools, tool_docs="on_demand")
    prompt = (await orc.execute(lead, "go")).value
    assert expected in prompt and len(prompt) < 10_000


@pytest.mark.parametrize("query", ["", "Api0", "delete invoice", "invoice " * 100_000], ids=len)
async def test_an_answer_is_bounded_and_does_not_stall_the_host(orc, query):
    tools = [tool(each, description="An invoice. " + "word " * 5000) for each in many()]
    lead = agent(tools=in_namespaces(tools, 1), tool_docs="on_demand")
    chat = await orc.start(lead)
    await chat.eval("1")
    async with bounded_work():
        answer = (await chat.eval("help(q)", inputs={"q": query})).unwrap()
    assert "invoice" in answer and len(answer) <= 20_000


async def test_a_name_is_looked_up_and_a_mistake_in_one_is_not_searched_for(orc):
    tools = in_namespaces(many(), 2)
    assert (await helped(orc, tools, "get_order")).startswith("Api0.get_order(")
    assert "Did you mean 'Api0.get_order'?" in await helped(orc, tools, "Api0.get_ordr")
    assert "no function that matches 'purple cow'" in await helped(orc, tools, "purple cow")


async def test_an_undefined_name_points_to_help_in_place_of_500_tools(orc):
    outcome = await orc.eval(agent(tools=many(), tool_docs="on_demand"), "zzz()")
    assert 'help("some words")' in outcome.reason.message and len(outcome.reason.message) < 500
