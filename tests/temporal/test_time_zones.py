from orchestrator import Config, Orchestrator
from tests.temporal.team import Puppet


async def test_the_zone_of_an_orchestrator_or_of_a_call_crosses_a_queue(fleet):
    async with Orchestrator(Config(timezone="Asia/Tokyo"), **fleet.servers) as orc:
        for settings, offset in (({}, "+0900"), ({"timezone": "Asia/Kolkata"}, "+0530")):
            run = await orc.submit(Puppet, "finish(os.date('%z'))", queue="east", **settings)
            assert (await run.result()).unwrap() == offset
