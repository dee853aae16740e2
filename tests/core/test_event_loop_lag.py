"""No tenant can keep the event loop busy, whatever its snippet or its model sends."""

import gc
import time

import pytest

from orchestrator import Config, Orchestrator
from tests.stalls import ENDLESS, TENANTS, assert_no_stall, best_of_three, lags


@pytest.fixture
def without_full_collections():
    """A full collection's length depends on all that the test process holds."""
    before = gc.get_threshold()
    gc.set_threshold(before[0], before[1], 10**9)
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize("name", TENANTS)
@best_of_three
async def test_the_loop_stays_responsive_beside_a_tenant(name, without_full_collections):
    make, expected = TENANTS[name]
    tenant, timeout = make(), 0.5 if name in ENDLESS else 60
    async with Orchestrator(Config(language="python", sandbox_timeout=timeout)) as orc:
        await orc.eval(tenant, "1")
        # The loop's own CPU time is measured, so that other processes cannot fail the test.
        async with lags(time.thread_time) as found:
            await orc.execute(tenant, "go")
    assert expected is None or expected in tenant.model.requests[1].last
    assert_no_stall(max(found))
