import pytest

from orchestrator import Orchestrator
from orchestrator.testing import code
from tests.agents import agent


@pytest.mark.parametrize("ending", ["finish('Drawn.')", "await finish('Drawn.')"])
async def test_a_chart_that_is_open_at_finish_reaches_the_user(ending):
    pytest.importorskip("matplotlib")
    snippet = f"import matplotlib.pyplot as plt\nplt.plot([1, 2])\n{ending}"
    lead = agent("Lead", code(snippet), language="python", allow_imports=["matplotlib"])
    async with Orchestrator() as orc:
        outcome = await orc.execute(lead, "Go.")
    assert (outcome.unwrap(), len(outcome.images)) == ("Drawn.", 1)
