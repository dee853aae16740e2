from orchestrator import Orchestrator
from tests.agents import agent


def outline(node):
    return [f"{node.kind} {node.name} {node.error or node.status}", *map(outline, node.children)]


async def test_the_trace_is_the_whole_tree_with_its_refusals_and_timeouts(traced):
    outcome, _ = await traced()
    request = ["model scripted ok"]
    assert outline(outcome.trace) == [
        "agent Lead ok",
        request,
        [
            "snippet lua ok",
            ["agent Child ok", request, ["snippet lua ok", ["tool look_up ok"]]],
            ["agent Child budget_exceeded"],
            ["agent Held timeout"],
        ],
        request,
    ]
    for node in outcome.trace.walk():
        assert node.trace_id == outcome.trace.trace_id
        assert all(node.started <= c.started <= c.ended <= node.ended for c in node.children)
    assert [node.usage.tokens for node in outcome.trace.children] == [2, 10, 2]


async def test_a_flood_of_calls_cannot_grow_the_trace_without_bound():
    async def nothing():
        pass

    async with Orchestrator() as orc:
        outcome = await orc.eval(agent(tools=[nothing]), "for i = 1, 10005 do nothing() end")
    [snippet] = outcome.trace.children
    assert (len(snippet.children), snippet.omitted) == (10_000, 5)
