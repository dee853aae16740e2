"""What a pydantic-ai agent sends, and what its readers are shown."""

import pydantic_ai

from orchestrator import Config, Orchestrator, Stream
from orchestrator.events import TextDelta
from orchestrator.testing import ScriptedModel
from tests.agents import agent
from tests.streams import events_of, shown

SCRIPT = "AgentTool.call(Clerk, 'card 4111').value"


async def test_the_orchestrators_history_processor_sees_its_requests():
    def redact(messages):
        messages[0].parts[0].content = messages[0].parts[0].content.replace("4111", "####")
        return messages

    clerk = pydantic_ai.Agent(ScriptedModel(lambda request: request.task), name="Clerk")
    async with Orchestrator(Config(history_processor=redact)) as orc:
        assert (await orc.eval(agent(agents=[clerk]), SCRIPT)).value == "card ####"


async def test_an_answer_that_its_validator_rejects_is_discarded():
    clerk = pydantic_ai.Agent(ScriptedModel("bad", "good"), name="Clerk")

    @clerk.output_validator
    def check(output: str) -> str:
        if output == "bad":
            raise pydantic_ai.ModelRetry("Try again.")
        return output

    async with Orchestrator() as orc:
        events, outcome = await events_of(Stream(orc.eval, agent(agents=[clerk]), SCRIPT))
    assert shown(events, TextDelta) == [outcome.value] == ["good"]
