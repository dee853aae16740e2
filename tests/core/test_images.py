"""Images go up a tree to its outcome, within the memory that the tree may use."""

import pytest

from orchestrator import Agent
from orchestrator.testing import code
from tests.agents import agent
from tests.images import MB, block, data_of, png


def shot(number: int):
    return block(png(number))


def seen(request):
    contents = [part.content for m in request.messages[::2] for part in m.parts]
    return [item.data for each in contents if isinstance(each, list) for item in each[1:]]


async def test_a_sub_agents_images_reach_its_callers_model_and_outcome_once(orc):
    painter = agent("Painter", code("show(png(1))"), code("finish(shot(2))"), tools=[png, shot])
    snippet = "r = AgentTool.call(Painter, 'go')\nshow(png(3))\nr.value"
    lead = agent("Lead", code(snippet), "done", agents=[painter], tools=[png])
    outcome = await orc.execute(lead, "go")
    assert data_of(outcome) == seen(lead.model.requests[1]) == [png(1), png(2), png(3)]
    assert data_of(outcome.trace.children[1]) == [png(3)]
    assert lead.model.requests[1].last.endswith("\nImages shown: 3.")


async def test_a_tools_image_is_data_until_the_snippet_shows_it(orc):
    lead = agent("Lead", code("x = shot(1)"), code("finish(x['data'])"), tools=[shot])
    outcome = await orc.execute(lead, "go")
    assert (outcome.value, outcome.images) == (shot(1)["data"], [])


async def test_a_value_keeps_its_images_as_data(orc):
    outcome = await orc.eval(agent(tools=[shot]), "shot(1)")
    assert (outcome.value, data_of(outcome)) == (shot(1), [png(1)])


async def test_a_cancel_and_a_group_have_their_images_and_each_turn_has_its_own(orc):
    painter = agent("Painter", code("show(png(1))"), "done", code("show(png(2))"), tools=[png])
    assert data_of(await orc.parallel([(painter, "a"), (painter, "b")])) == [png(1)] * 2
    chat = await orc.start(painter)
    first, second = await chat.call("go"), await chat.call("go")
    assert (data_of(first), second.ok, data_of(second)) == ([png(1)], False, [png(2)])


async def test_the_model_is_told_of_the_images_in_a_value_that_are_past_the_limits(orc):
    def many():
        return [png(0, 6 * MB), *map(png, range(25))]

    lead = agent("Lead", code("many()"), "done", tools=[many])
    assert data_of(await orc.execute(lead, "go")) == [*map(png, range(20))]
    assert lead.model.requests[1].last.endswith("their size or their number: 6.")


async def test_an_image_is_found_beside_a_list_that_is_too_long_to_search(orc):
    def table():
        return [list(range(50_000)), png()]

    assert data_of(await orc.eval(agent(tools=[table]), "table()")) == [png()]


@pytest.mark.parametrize(("limit", "is_full"), [(8 * MB, True), (24 * MB, False)])
async def test_a_history_counts_the_images_that_it_still_holds(orc, limit, is_full):
    replies = [reply for n in range(30) for reply in (code(f"show(png({n}, {MB}))"), "done")]
    chat = await orc.start(agent("Lead", *replies, tools=[png]), max_tree_memory=limit)
    outcomes = [await chat.call("go") for _ in range(30)]
    assert any("max_tree_memory" in n.result for o in outcomes for n in o.trace.walk()) == is_full


async def test_show_is_refused_when_the_tree_has_no_room(orc, pick):
    loop = pick("for n = 1, 20 do show(x) end", "for n in range(20): show(x)")
    lead = agent(max_tree_memory=8 * MB)
    outcome = await orc.eval(lead, loop, inputs={"x": png(0, MB)})
    assert "max_tree_memory" in outcome.reason.message and 0 < len(outcome.images) < 8


async def test_sub_agents_images_stay_within_the_traces_share_and_the_roots_need_not(orc):
    class Lead(Agent):
        """You lead."""

        tools = [png]
        agents = [agent("Painter", code(f"show(png(1, {MB}))"), "done", tools=[png])]

    script = "AgentTool.call(Painter, 'go')\n" * 10 + f"show(png(2, {2 * MB}))\n" * 3
    outcome = await orc.eval(Lead, script, max_tree_memory=32 * MB)
    assert data_of(outcome) == [png(1, MB)] * 5 + [png(2, 2 * MB)] * 3
    assert sum(node.details.get("omitted_images", 0) for node in outcome.trace.walk()) == 5


@pytest.mark.parametrize(("vision", "images"), [(True, [png(1)]), (False, [])])
async def test_a_sub_agents_model_sees_an_image_in_its_task(orc, vision, images):
    critic = agent("Critic", "fine", vision=vision)
    await orc.eval(agent(agents=[critic], tools=[shot]), "AgentTool.call(Critic, shot(1))")
    [request] = critic.model.requests
    assert seen(request) == images and '"data": "<image/png, 100 bytes>"' in request.task
