from orchestrator import Orchestrator
from tests.agents import agent
from tests.processes import SPIN


async def test_a_resumed_conversation_has_the_helper_code_that_it_was_started_with(store):
    lead = agent(binding_scope="conversation")
    setup = "seen = {}; function note(n) seen[#seen + 1] = n + require('base') end"
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead, setup=setup, modules={"base": "return 10"}, sandbox_cpu=0.1)
        (await chat.eval("note(1)")).unwrap()
    async with Orchestrator(store=store) as orc:
        again = await orc.resume(lead, chat.id)
        assert (await again.eval("note(2); return seen")).unwrap() == [11, 12]
        assert "CPU time" in (await again.eval(SPIN["lua"])).reason.message
