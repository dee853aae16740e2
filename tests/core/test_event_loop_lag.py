"""No tenant can keep the event loop busy, whatever its snippet or its model sends."""

import pytest

from orchestrator import Config, Orchestrator
from tests.stalls import ENDLESS, TENANTS, bounded_work


@pytest.mark.parametrize("name", TENANTS)
async def test_the_loop_stays_responsive_beside_a_tenant(name):
    make, expected = TENANTS[name]
    tenant, timeout = make(), 0.5 if name in ENDLESS else 60
    async with Orchestrator(Config(language="python", sandbox_timeout=timeout)) as orc:
        await orc.eval(tenant, "1")
        async with bounded_work():
            await orc.execute(tenant, "go")
    assert expected is None or expected in tenant.model.requests[1].last
