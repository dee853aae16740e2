"""With `dataframes`, DataFrames pass between agents, and a model sees only a few rows of one."""

import json

import pytest

from orchestrator import Agent, Config, ConfigError, Orchestrator, delegation
from orchestrator._records.text import as_json
from orchestrator.testing import code, tool_call
from tests.agents import Echo, agent
from tests.dataframes import SAMPLES, VISITS, assert_same, np, pd

RECORDS = [{"n": 1}, {"n": 2}]
WITH = {"language": "python", "dataframes": True}


@pytest.fixture
async def orc():
    async with Orchestrator(Config(**WITH)) as orc:
        yield orc


class Doubler(Agent):
    """Doubles tables."""

    @delegation(returns=pd.DataFrame)
    def double(self, table: pd.DataFrame):
        """Put a table below itself."""
        return pd.concat([table, table])

    async def handle(self, task):
        return task


async def test_it_goes_in_as_an_input_through_a_sub_agent_and_out_as_the_answer(orc):
    sub = agent("Sub", code("finish(part)"), returns=pd.DataFrame)
    script = "finish(AgentTool.gather([(Sub, 'go', {'part': visits})])[0].value)"
    lead = agent("Lead", code(script), agents=[sub], returns=pd.DataFrame)
    assert_same((await orc.execute(lead, "go", inputs={"visits": VISITS})).value, VISITS)


async def test_a_handle_and_a_contract_get_it_as_itself(orc):
    script = "AgentTool.call(Echo, [t]).value[0], Doubler.double(t).value"
    outcome = await orc.eval(agent(agents=[Echo, Doubler]), script, inputs={"t": VISITS})
    doubled = pd.concat([VISITS, VISITS])
    assert_same(outcome.value[0], VISITS)
    assert_same(outcome.value[1], doubled)
    assert_same((await orc.execute(Doubler.double, {"table": VISITS})).value, doubled)


async def test_a_caller_or_a_sub_agent_without_the_setting_gets_records(language, pick):
    sub = agent("Sub", code("finish(t)"), returns=pd.DataFrame, **WITH)
    plain = agent("Plain", code("finish(t[1])"), language=language)
    inputs = {"t": pd.DataFrame(RECORDS)}
    async with Orchestrator() as orc:
        up = pick(
            "return AgentTool.call(Sub, 'go', {t = t}).value",
            "AgentTool.call(Sub, 'go', {'t': t}).value",
        )
        caller = agent(agents=[sub], language=language)
        assert (await orc.eval(caller, up, inputs=inputs)).value == RECORDS
        down = "AgentTool.call(Plain, 'go', {'t': t}).value"
        outcome = await orc.eval(agent(agents=[plain], **WITH), down, inputs=inputs)
        assert outcome.value == RECORDS[pick(0, 1)]


async def test_in_a_models_task_it_is_written_as_records(orc):
    reader = agent("Reader", lambda request: request.task)
    lead, inputs = agent(agents=[reader]), {"t": pd.DataFrame(RECORDS)}
    outcome = await orc.eval(lead, "AgentTool.call(Reader, t).value", inputs=inputs)
    assert json.loads(outcome.value) == RECORDS


async def test_a_model_can_answer_with_records_and_is_told_of_a_wrong_answer(orc):
    replies = code("finish(5)"), tool_call("final_result", value=RECORDS)
    lead = agent("Lead", *replies, returns=pd.DataFrame)
    assert_same((await orc.execute(lead, "go")).value, pd.DataFrame(RECORDS))
    assert "should be an instance of DataFrame" in lead.model.requests[1].last


async def test_a_json_schema_gets_its_records_and_other_classes_are_still_refused(orc):
    lead = agent("Lead", code("finish(t)"), returns={"type": "array"})
    assert (await orc.execute(lead, "go", inputs={"t": pd.DataFrame(RECORDS)})).value == RECORDS
    with pytest.raises(ConfigError, match="must be a type hint"):
        await orc.execute(agent(returns=pd.Index), "go")


async def test_the_model_sees_its_shape_its_types_and_a_few_rows(orc):
    table = pd.DataFrame({"ward": [f"ward {n}" for n in range(80_000)], "beds": 1.5})
    lead = agent("Lead", code("{'all': [t]}"), "done")
    await orc.execute(lead, "go", inputs={"t": table})
    first, second = lead.model.requests
    text = "object" if pd.__version__ < "3" else "str"
    for told in (str(first.messages[0].parts), second.last):
        assert f'"shape": [80000, 2], "columns": ["ward: {text}", "beds: float64"]' in told
        assert '["ward 4", 1.5]' in told and "ward 5" not in told


def test_one_of_up_to_ten_rows_is_shown_whole():
    shown = json.loads(as_json(pd.Series([1, 3]).describe()))["first_rows"]
    assert (len(shown), shown[-1]) == (8, ["max", 3])


@pytest.mark.parametrize("name", SAMPLES)
def test_any_of_them_is_shown_as_json_and_within_a_limit(name):
    value = SAMPLES[name]
    assert json.loads(as_json([value]))[0]["shape"] == list(value.shape)
    assert len(as_json([value], 300)) < 400


async def test_the_prompt_names_the_classes_only_where_they_cross_as_themselves(orc):
    def fit(table: pd.DataFrame, weights: np.ndarray | None = None) -> pd.Series: ...

    lead = agent("Lead", "done", tools=[fit], agents=[Doubler])
    await orc.execute(lead, "go")
    await orc.execute(lead, "go", dataframes=False)
    with_setting, without = (request.instructions for request in lead.model.requests)
    assert (
        "fit(table: pd.DataFrame, weights: np.ndarray | None = None) -> pd.Series" in with_setting
    )
    assert "Doubler.double(table: pd.DataFrame) -> outcome of pd.DataFrame" in with_setting
    assert "fit(table: list[dict], weights: list | None = None) -> list" in without
    assert "import pandas" in with_setting and "pandas" not in without


async def test_one_that_the_tree_has_no_memory_for_is_an_error_in_the_snippet(orc):
    script = (
        "import numpy\ntry: take(numpy.ones(10**6))\nexcept Exception as e: told = str(e)\ntold"
    )

    def take(array): ...

    outcome = await orc.eval(agent(tools=[take]), script, max_tree_memory=8 * 2**20)
    assert "max_tree_memory" in outcome.value
