"""DataFrames cross a queue as themselves if the agent or its caller has the setting."""

from orchestrator import delegate_to
from tests.agents import agent
from tests.dataframes import VISITS, assert_same
from tests.temporal.team import Puppet, Tabulator

WITH = {"language": "python", "dataframes": True}


async def test_a_submitted_run_takes_one_as_an_input_and_answers_with_it(orc):
    submitted = await orc.submit(Puppet, "finish(t)", queue="east", inputs={"t": VISITS}, **WITH)
    assert_same((await submitted.result()).unwrap(), VISITS)


async def test_a_snippet_sends_one_to_a_queued_agent_and_gets_one_back(orc):
    lead = agent(agents=[delegate_to(Tabulator, queue="east")], **WITH)
    outcome = await orc.eval(lead, "AgentTool.call(Tabulator, t).unwrap()", inputs={"t": VISITS})
    assert_same(outcome.unwrap(), VISITS)


async def test_without_the_setting_it_crosses_as_records(orc):
    submitted = await orc.submit(Tabulator, {"n": [1, 2]}, queue="east")
    assert (await submitted.result()).unwrap() == [{"n": 1}, {"n": 2}]
