import pytest

from orchestrator import Agent, Orchestrator
from tests.provider import GEMINI, MESSAGES, RESPONSES, name_of


class Planner(Agent):
    """You plan deliveries."""


@pytest.mark.parametrize(
    ("provider", "model", "expected"),
    [
        pytest.param(api, model, expected, id=name_of(api))
        for api, model, expected in [
            (RESPONSES, "openai:gpt-5.4", "'effort': 'high'"),
            (MESSAGES, MESSAGES.model, "'budget_tokens'"),
            (GEMINI, GEMINI.model, "'HIGH'"),
        ]
    ],
    indirect=["provider"],
)
async def test_one_setting_reaches_each_provider_in_its_own_form(provider, model, expected):
    provider.reply = lambda _: "North first."
    async with Orchestrator() as orc:
        for settings in ({}, {"thinking": "high", "max_tokens": 32_000}):
            assert await orc.execute(Planner, "Plan.", model=model, model_settings=settings)
    assert [expected in str(request.body) for request in provider.requests] == [False, True]
