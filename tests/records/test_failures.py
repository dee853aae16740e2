"""Finding a trace's failures, and reading a trace as a table."""

import json

import anyio
import pandas
import pytest

import orchestrator
from orchestrator import Budget, Context, needs_approval
from orchestrator.testing import code
from tests.agents import Broken, agent


def parse(text: str):
    return json.loads(text)


def origin(node):
    raised = node.details["raised"]
    return raised["type"], raised["file"], raised["line"], raised["function"]


def test_failures_has_what_failed_even_in_a_run_that_recovered():
    script = "AgentTool.call(Broken, 'sums')\nparse('{')"
    lead = agent("Lead", code(script), "Done.", tools=[parse], agents=[Broken])
    outcome = orchestrator.run(lead, "go")
    assert outcome.ok and [repr(node) for node in outcome.trace.failures()] == [
        "<snippet lua: runtime>",
        "<agent Broken: failed>",
        "<tool parse: failed>",
    ]


def test_a_pause_and_work_that_was_cancelled_are_not_failures():
    async def hang():
        await anyio.sleep_forever()

    replies = code("hang()"), code("parse('1')")
    lead = agent("Lead", *replies, tools=[hang, needs_approval(parse)], sandbox_timeout=0.3)
    trace = orchestrator.run(lead, "go").trace
    assert {node.error or node.status for node in trace.walk()} >= {
        "cancelled",
        "awaiting_approval",
    }
    assert [node.error for node in trace.failures()] == ["timeout"]
    assert not any("raised" in node.details for node in trace.walk())


def test_an_exception_is_placed_in_the_users_code_and_not_in_the_library_that_raised_it():
    def load():
        pandas.Series([1]).loc["missing"]

    script = "pcall(parse, '{'); pcall(load_it); AgentTool.call(Broken, 'x'); pcall(parse)"
    load.__name__ = "load_it"
    lead = agent("Lead", code(script), "Done.", tools=[parse, load], agents=[Broken])
    parsed, loaded, broken, misused = orchestrator.run(lead, "go").trace.failures()
    line = parse.__code__.co_firstlineno + 1
    assert origin(parsed) == ("JSONDecodeError", __file__, line, "parse")
    assert origin(loaded) == ("KeyError", __file__, load.__code__.co_firstlineno + 1, "load")
    handle = Broken.handle.__code__
    assert origin(broken) == (
        "RuntimeError",
        handle.co_filename,
        handle.co_firstlineno + 1,
        "handle",
    )
    assert "raised" not in misused.details  # the snippet's mistake never reached the user's code


def test_an_exception_in_a_program_that_is_installed_is_placed_in_that_program():
    file, module = "/venv/site-packages/shop/tools.py", {"__name__": "shop.tools"}
    exec(
        compile("import pandas\ndef load_it():\n pandas.Series([1]).loc['x']", file, "exec"), module
    )
    lead = agent("Lead", code("pcall(load_it)"), "Done.", tools=[module["load_it"]])
    [failure] = orchestrator.run(lead, "go").trace.failures()
    assert origin(failure) == ("KeyError", file, 3, "load_it")


def test_the_model_is_not_told_where_the_users_code_is():
    lead = agent("Lead", code("parse('{')"), "Done.", tools=[parse])
    orchestrator.run(lead, "go")
    told = lead.model.requests[-1].last
    assert "JSONDecodeError" in told and "test_failures" not in told


def test_records_are_flat_and_their_own_columns_add_up_to_the_total():
    def search(context: Context):
        context.add_usage(cost=0.25)

    helper = agent(
        "Helper", code("search()\nparse('{')"), "No.", tools=[search, parse], tokens=(7, 1)
    )
    lead = agent(
        "Lead", code("AgentTool.call(Helper, 'a')"), "Done.", agents=[helper], tokens=(3, 2)
    )
    budget = Budget(rates={"input": 1000, "output": 1000})
    trace = orchestrator.run(lead, "go", budget=budget).trace
    records = trace.to_records()
    assert [record["id"] for record in records] == [node.id for node in trace.walk()]
    assert len({tuple(record) for record in records}) == 1
    kinds = {type(value) for record in records for value in record.values()}
    assert kinds <= {str, int, float, bool, type(None)}
    frame = pandas.DataFrame(records).set_index("id")
    assert frame.groupby("agent").own_tokens.sum().to_dict() == {"Helper": 16, "Lead": 10}
    assert frame.own_cost.sum() == pytest.approx(trace.usage.cost) == pytest.approx(0.276)
    snippet, tool = frame[frame.failed].itertuples()
    assert (snippet.line, snippet.depth, tool.parent_id) == (2, 3, snippet.Index)
    assert (tool.file, tool.line) == (__file__, parse.__code__.co_firstlineno + 1)
    assert trace.failures()[1].to_records() == [r for r in records if r["id"] == tool.Index]
