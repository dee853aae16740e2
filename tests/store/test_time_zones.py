from orchestrator import Orchestrator
from tests.agents import agent


async def test_a_resumed_conversation_has_the_zone_that_it_was_started_with(store):
    lead = agent()
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead, timezone="Asia/Tokyo")
        (await chat.eval("return 1")).unwrap()
    async with Orchestrator(store=store) as orc:
        again = await orc.resume(lead, chat.id)
        assert (await again.eval("return os.date('%z')")).unwrap() == "+0900"
