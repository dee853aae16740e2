import pytest

from orchestrator import Config, ConfigError, Orchestrator
from orchestrator.testing import code
from tests.agents import agent


async def test_every_agent_of_an_orchestrator_has_its_zone_and_is_told(language, pick):
    offset = pick("finish(os.date('%z'))", "import time; finish(time.strftime('%z'))")
    helper, talker = agent("Helper", code(offset)), agent("Talker", "Hello.", language=None)
    calls = "AgentTool.call(Talker, 'Go.'); finish(AgentTool.call(Helper, 'Go.').value)"
    lead = agent("Lead", code(calls), agents=[helper, talker])
    async with Orchestrator(Config(language=language, timezone="Asia/Tokyo")) as orc:
        assert (await orc.execute(lead, "Go.")).unwrap() == "+0900"
    for each in (lead, helper, talker):
        assert "Asia/Tokyo" in each.model.requests[0].instructions


def test_a_name_that_is_no_zone_is_refused():
    with pytest.raises(ConfigError, match=r"timezone='Tokyo'.*Did you mean 'Asia/Tokyo'"):
        Config(timezone="Tokyo")
