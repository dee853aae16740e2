from tests.processes import SPIN
from tests.temporal.team import Puppet


async def test_helper_code_and_the_cpu_limit_cross_a_queue(orc):
    settings = {"setup": "RATE = 2", "modules": {"base": "return 10"}, "sandbox_cpu": 0.1}
    run = await orc.submit(Puppet, "finish(RATE * require('base'))", queue="east", **settings)
    assert (await run.result()).unwrap() == 20
    run = await orc.submit(Puppet, SPIN["lua"], queue="east", **settings)
    assert "0.1 s of CPU time" in (await run.result()).unwrap()
