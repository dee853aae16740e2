"""Reads streams as an application would."""

from orchestrator.events import DeltasDiscarded, Ended, Started


async def events_of(stream):
    async with stream:
        return [event async for event in stream], stream.outcome


def shown(events, kind):
    """List the texts that a reader would be left with, one for each node that has any."""
    texts = {}
    for event in events:
        if isinstance(event, kind):
            texts[event.node.id] = texts.get(event.node.id, "") + event.text
        elif isinstance(event, DeltasDiscarded):
            texts.pop(event.node.id, None)
    return list(texts.values())


def assert_is_a_tree(events):
    """Each node starts once, inside its parent, and ends once."""
    running, ended = set(), set()
    for event in events:
        data = event.to_dict()
        if isinstance(event, Started):
            assert data["node"] not in running | ended
            assert data["parent"] in running or not (running or ended)
            running.add(data["node"])
        elif isinstance(event, Ended):
            running.remove(data["node"])
            ended.add(data["node"])
    assert ended and not running
