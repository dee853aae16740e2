"""`inputs=` puts variables in an agent's sandbox, and its model gets only their descriptions."""

import pytest

import orchestrator
from orchestrator import Config, ConfigError, Orchestrator
from orchestrator.testing import code
from tests.agents import Echo, agent
from tests.processes import OUT_OF_MEMORY, UNSAVED
from tests.store.helpers import one_store_for_each_language

MB = 2**20


@pytest.fixture
def length(pick):
    return lambda name: pick(f"#{name}", f"len({name})")


def everything_told(request):
    return "\n".join(str(part.content) for part in request.messages[0].parts)


async def test_the_model_gets_a_description_and_its_code_gets_the_data(orc, length):
    rows = [{"id": n, "name": f"person {n}"} for n in range(50_000)]
    lead = agent("Lead", code(f"finish({length('rows')} + limit)"))
    assert (await orc.execute(lead, "Count.", inputs={"rows": rows, "limit": 3})).value == 50_003
    [request] = lead.model.requests
    told = everything_told(request)
    assert '- rows: a list of 50,000 items, which are maps with the keys "id", "name"' in told
    assert '"person 2"' in told and "person 3" not in told and "- limit: 3" in told
    assert request.task == "Count."


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("line\n" * 10**5, "text of 500,000 characters in 100,000 lines"),
        ("\0" * 10**5, "text of 100,000 characters"),
        (b"\xff" * 10**5, "100,000 bytes"),
        ({str(n) * 99: ["x" * 999] * 99 for n in range(999)}, "a map of 999 entries"),
        ([dict.fromkeys(map(str, range(9999)), "x")] * 9, "a list of 9 items"),
        (set(range(10**5)), "a list of 100,000 items. It starts 0, 1, 2"),
        ([], "a list of 0 items"),
    ],
    ids=["text", "escapes", "bytes", "map", "wide records", "set", "empty"],
)
async def test_a_description_stays_under_2000_characters(orc, value, expected):
    lead = agent("Lead", "done")
    await orc.execute(lead, "go", inputs={"x": value})
    description = lead.model.requests[0].messages[0].parts[0].content
    assert expected in description and len(description) < 2000


def test_run_takes_inputs():
    assert orchestrator.run(agent("Lead", code("finish(x)")), "go", inputs={"x": 1}).value == 1


@pytest.mark.parametrize("scope", ["iteration", "turn"])
async def test_inputs_last_for_the_chat_with_their_changes_and_other_variables_do_not(orc, scope):
    replies = code("a = a + 10\nc = 1"), code("finish(a + b)"), code("finish(a + b)")
    lead = agent("Lead", *replies, code("finish(c + 0)"), "no")
    chat = await orc.start(lead, inputs={"a": 1}, binding_scope=scope)
    assert (await chat.call("one", inputs={"b": 2})).value == 13
    assert (await chat.call("two")).value == 13
    assert (await chat.call("three")).value == "no"
    told = str([part.content for message in chat.messages[::2] for part in message.parts])
    assert told.count("- a: 1") == told.count("- b: 2") == 1


async def test_a_cast_takes_inputs_which_last_as_long_as_variables(orc):
    chat = await orc.start(agent("Lead", "noted"), binding_scope="conversation")
    await chat.cast("remember", inputs={"x": 5})
    assert (await chat.eval("finish(x)")).value == 5


async def test_an_input_is_copied_when_it_is_given(orc):
    rows = [1]
    chat = await orc.start(agent(), inputs={"rows": rows})
    rows.append(2)
    assert (await chat.eval("finish(rows)")).value == [1]


@pytest.mark.parametrize("can_be_saved", [True, False])
async def test_a_large_input_outlives_a_kill_and_the_model_is_told_if_it_was_reset(
    orc, language, pick, length, can_be_saved
):
    spoil = f"{UNSAVED[language].make}; big['more'] = unsaved; unsaved = {pick('nil', 'None')}"
    steps = "small = small + 1\n" + ("" if can_be_saved else spoil), OUT_OF_MEMORY[language]
    size = length("big['text']")
    lead = agent("Lead", *map(code, steps), code(f"finish({size} + small)"))
    inputs = {"big": {"text": "x" * 20 * MB}, "small": 1}
    assert (await orc.execute(lead, "go", inputs=inputs)).value == 20 * MB + 2
    told = lead.model.requests[2].last
    assert told.startswith("Error (memory)")
    was_reset = told.endswith("as they were first given, without any change that you made: big.")
    assert was_reset != can_be_saved and "Lost" not in told


async def test_inputs_outlive_a_kill_in_the_first_snippet(orc, pick):
    hog = pick("local t = {} while true do t[#t + 1] = ('x'):rep(1e7) .. #t end", "b'x' * 10**9")
    lead = agent("Lead", code(f"x = 2\n{hog}"), code("finish(x)"))
    assert (await orc.execute(lead, "go", inputs={"x": 1})).value == 1


async def test_an_input_that_the_sandbox_cannot_load_is_named_as_the_cause(orc):
    outcome = await orc.eval(agent(), "1", inputs={"x": "x" * 30 * MB}, sandbox_memory=32 * MB)
    assert outcome.reason.error == "memory" and "Its inputs take 30 MB" in outcome.reason.message


async def test_a_large_input_that_was_deleted_stays_deleted(orc, pick):
    hog = pick("local t = {} while true do t[#t + 1] = ('x'):rep(1e7) .. #t end", "b'x' * 10**9")
    chat = await orc.start(agent(), inputs={"text": "x" * 11 * MB}, binding_scope="conversation")
    await chat.eval(pick("text = nil", "del text"))
    assert (await chat.eval(hog)).reason.error == "memory"
    assert (await chat.eval(pick("return text == nil", "'text' not in dir()"))).value is True


@pytest.mark.parametrize("scope", ["turn", "conversation"])
@one_store_for_each_language
async def test_inputs_outlive_a_resume(store, language, length, scope):
    lead = agent("Lead", "noted", repeat=True, binding_scope=scope)
    async with Orchestrator(Config(language=language), store=store) as orc:
        chat = await orc.start(lead, inputs={"text": "x" * 11 * MB, "n": 1})
        await chat.eval("n = n + 1")
    async with Orchestrator(Config(language=language), store=store) as orc:
        chat = await orc.resume(lead, chat.id)
        value = (await chat.eval(f"finish({length('text')} + n)")).value
        await chat.call("go")
    assert value == 11 * MB + 2
    assert "- text: text of 11,534,336 characters" in everything_told(lead.model.requests[0])


async def test_a_snippet_hands_inputs_to_each_kind_of_call(orc, pick):
    sub = agent("Sub", code("finish(x)"), repeat=True, binding_scope="conversation")
    script = pick(
        """local id = AgentTool.start_link(Sub, nil, {x = 4}).value
        local first = AgentTool.call(id, "go").value
        AgentTool.cast(id, "go", {x = 5})
        return {
          AgentTool.call(Sub, "go", {x = 1}).value,
          AgentTool.parallel{{Sub, "go", {x = 2}}}.value[1],
          AgentTool.gather{{Sub, "go", {x = 3}}}[1].value, first, AgentTool.call(id, "go").value,
          AgentTool.call(id, "go", {x = 6}).value,
        }""",
        """id = AgentTool.start_link(Sub, inputs={"x": 4}).value
first = AgentTool.call(id, "go").value
AgentTool.cast(id, "go", {"x": 5})
[AgentTool.call(Sub, "go", {"x": 1}).value, AgentTool.parallel([(Sub, "go", {"x": 2})]).value[0],
 AgentTool.gather([(Sub, "go", {"x": 3})])[0].value, first, AgentTool.call(id, "go").value,
 AgentTool.call(id, "go", {"x": 6}).value]""",
    )
    assert (await orc.eval(agent(agents=[sub]), script)).unwrap() == [1, 2, 3, 4, 5, 6]


async def test_a_snippets_inputs_count_towards_the_trees_memory_while_they_are_held(orc, pick):
    sub = agent("Sub", "noted", repeat=True, binding_scope="conversation")
    chat = await orc.start(
        agent(agents=[sub]), max_tree_memory=8 * MB, binding_scope="conversation"
    )
    await chat.eval("id = AgentTool.start_link(Sub).value")
    give = pick(
        "return AgentTool.call(id, 'go', {{{} = ('x'):rep(1e6)}})",
        "AgentTool.call(id, 'go', {{'{}': 'x' * 10**6}})",
    )
    assert all([(await chat.eval(give.format("same"))).value[0] == "ok" for _ in range(10)])
    outcomes = [await chat.eval(give.format(f"new{n}")) for n in range(10)]
    assert "max_tree_memory" in str(outcomes[-1]) and outcomes[0].value[0] == "ok"


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a b": 1}, "not a valid name"),
        ({"while": 1}, "is a keyword"),
        ({"Echo": 1}, "would hide Lead's own Echo"),
        ({"x": object()}, "a value of type object is not plain data"),
        ([1], "inputs must map names to values"),
        ({f"x{n}": n for n in range(101)}, "100 inputs"),
        ({"x": "x" * 9 * MB}, "sandbox_memory is only 8,388,608"),
    ],
)
async def test_a_bad_input_is_refused_before_any_request(orc, inputs, message):
    lead = agent("Lead", "never", agents=[Echo], sandbox_memory=8 * MB)
    with pytest.raises(ConfigError, match=message):
        await orc.execute(lead, "go", inputs=inputs)
    assert lead.model.requests == []


async def test_an_agent_that_runs_no_code_refuses_inputs(orc, pick):
    with pytest.raises(ConfigError, match="Echo has a `handle`"):
        await orc.execute(Echo, "go", inputs={"x": 1})
    with pytest.raises(ConfigError, match="Lead runs no code"):
        await orc.execute(agent("Lead", "no"), "go", inputs={"x": 1}, language=None)
    script = pick("AgentTool.call(Echo, 1, {x = 1})", "AgentTool.call(Echo, 1, {'x': 1})")
    assert (
        "pass the data in its task" in (await orc.eval(agent(agents=[Echo]), script)).reason.message
    )
