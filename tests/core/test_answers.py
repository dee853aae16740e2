"""An answer stands only on what the model has seen, and no call is dropped beside one."""

import pytest

from orchestrator import Agent, delegation, needs_approval
from orchestrator.testing import code, tool_call
from tests.agents import agent

NOT_TAKEN = "Your answer was not taken"


def answer(value):
    return tool_call("final_result", value=value)


@pytest.fixture
def done():
    return []


@pytest.fixture
def tools(done):
    def ship(order: int) -> None:
        done.append(order)

    def bill() -> None:
        raise ConnectionError("the bank is shut")

    def stock() -> int:
        return 812

    return [ship, bill, stock]


def told(lead, request=1):
    return "\n".join(str(part.content) for part in lead.model.requests[request].messages[-1].parts)


@pytest.mark.parametrize("early", [answer(1), code("finish(1)")], ids=["final_result", "finish"])
@pytest.mark.parametrize(
    ("lua", "python", "news"),
    [
        ("bill()", "bill()", "the bank is shut"),
        ("print(stock())", "print(stock())", "812"),
        ("return stock()", "stock()", "812"),
        ("x = pcall(bill)", "try:\n    bill()\nexcept Exception:\n    pass", "nothing"),
    ],
    ids=["failed", "printed", "returned", "caught"],
)
async def test_an_answer_beside_an_unseen_result_is_given_again(
    orc, pick, tools, early, lua, python, news
):
    lead = agent("Lead", [code(pick(lua, python)), early], answer(2), tools=tools, returns=int)
    assert (await orc.execute(lead, "go")).unwrap() == 2
    assert news in told(lead) and NOT_TAKEN in told(lead)


async def test_an_answer_after_a_call_that_gave_nothing_needs_no_other_request(orc, tools, done):
    lead = agent("Lead", [code("ship(4)"), answer(1), answer(1)], tools=tools, returns=int)
    assert (await orc.execute(lead, "go")).unwrap() == 1
    assert done == [4]


@pytest.mark.parametrize("early", [answer(1), code("finish(1)")], ids=["final_result", "finish"])
async def test_a_call_after_an_answer_runs(orc, tools, done, early):
    lead = agent("Lead", [early, code("ship(4)")], answer(2), tools=tools, returns=int)
    lead.check_result = lambda self, result: done.append(f"checked {result}")
    assert (await orc.execute(lead, "go")).unwrap() == 2
    assert done == [4, "checked 2"]


async def test_a_block_after_finish_runs(orc, tools, done):
    reply = "```\nfinish(1)\n```\n```\nship(4)\n```"
    lead = agent("Lead", reply, code("finish(2)"), tools=tools, protocol="text")
    assert (await orc.execute(lead, "go")).unwrap() == 2
    assert done == [4]


async def test_two_different_answers_are_neither_taken(orc):
    lead = agent("Lead", [answer(1), answer(2)], answer(3), returns=int)
    assert (await orc.execute(lead, "go")).unwrap() == 3


async def test_an_answer_beside_a_contract_that_failed_is_given_again(orc):
    class Courier(Agent):
        """Delivers."""

        @delegation
        def deliver(self):
            """Deliver it."""

        async def handle(self, task):
            raise RuntimeError("no van")

    reply = [tool_call("Courier_deliver"), answer(1)]
    lead = agent("Lead", reply, answer(0), agents=[Courier], returns=int)
    assert (await orc.execute(lead, "go")).unwrap() == 0
    assert "no van" in told(lead)


async def test_a_failure_before_a_pause_still_holds_the_answer_back(orc, tools, done):
    ship, bill, _ = tools
    reply = [code("bill()"), code("ship(4)"), answer(1)]
    lead = agent("Lead", reply, answer(0), tools=[needs_approval(ship), bill], returns=int)
    chat = await orc.start(lead)
    [request] = (await chat.call("go")).pending
    assert (await chat.approve(request.id)).unwrap() == 0
    assert done == [4]


@pytest.mark.parametrize(
    "invention",
    [
        "Output:\n```\n5\n```\nSo it is 5.",
        "```text\n5\n```",
        "**Result:** 5",
        "Observation: 5",
        "Execution result:\n5",
        "Value: 5",
        "Out[1]: 5",
        "<tool_response>5</tool_response>",
        "<\uff5ctool\u2581output\u2581begin\uff5c>5",
    ],
)
async def test_a_reply_ends_where_it_begins_to_invent_output(orc, language, tools, done, invention):
    real = f"Let me look.\n```{language}\nn = stock()\n```"
    reply = f"{real}\n{invention}\n```{language}\nship(5)\nfinish(5)\n```"
    lead = agent("Lead", reply, code("finish(n)"), tools=tools, protocol="text")
    chat = await orc.start(lead)
    assert (await chat.call("go")).unwrap() == 812
    assert done == [] and chat.messages[1].text == real


async def test_a_heading_between_blocks_is_not_taken_for_output(orc, language, tools):
    reply = f"```{language}\nn = stock()\n```\nGive the result:\n```{language}\nfinish(n)\n```"
    lead = agent("Lead", reply, tools=tools, protocol="text")
    assert (await orc.execute(lead, "go")).unwrap() == 812


@pytest.mark.parametrize(
    "form", [r"{c} Ship it\nship(4)", r"ship(3) {c} then\n\tship(4)", r"n = 4\nship(n)"]
)
async def test_code_with_escaped_line_breaks_is_a_failed_step(orc, pick, tools, done, form):
    lead = agent("Lead", code(form.format(c=pick("--", "#"))), "done", tools=tools)
    outcome = await orc.execute(lead, "go")
    assert done == [] and "real line breaks" in told(lead)
    assert [node.error for node in outcome.trace.failures()] == ["syntax"]


async def test_an_escape_in_a_string_or_a_remark_is_no_line_break(orc, pick):
    source = r"finish('a\nb') {c} a \n separates them".format(c=pick("--", "#"))
    assert (await orc.eval(agent(), source)).unwrap() == "a\nb"
