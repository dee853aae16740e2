"""A real model writes the code. This runs on request: see docs/development/testing.md."""

import os

import pytest

from orchestrator import Agent, Orchestrator
from tests.processes import no_guests

URL, NAME = os.environ.get("LIVE_MODEL_URL"), os.environ.get("LIVE_MODEL_NAME")
pytestmark = pytest.mark.skipif(not URL, reason="set LIVE_MODEL_URL and LIVE_MODEL_NAME to run")


class Calculator(Agent):
    """You compute answers by writing code."""


@pytest.mark.timeout(600)
async def test_a_real_models_code_reaches_the_sandbox_and_every_turn_ends_cleanly(language):
    # The SDK is slow to import, and this test is usually skipped.
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(NAME, provider=OpenAIProvider(base_url=URL, api_key="none"))
    settings = {"model_settings": {"max_tokens": 200, "temperature": 0}, "max_iterations": 3}
    snippets = []
    async with Orchestrator() as orc:
        for task in ("print 17 * 23", "print the sum of 1 to 100", "print 'hello' in upper case"):
            outcome = await orc.execute(
                Calculator,
                f"Write {language} code to {task}.",
                model=model,
                language=language,
                protocol="text",
                **settings,
            )
            ran = [node for node in outcome.trace.children if node.kind == "snippet"]
            print(f"\n{task}: {outcome!r:.150}\n  {[(n.error, n.output[:30]) for n in ran]}")
            assert outcome.ok or outcome.reason.error.startswith("reached_max_")
            assert outcome.usage.output_tokens > 0
            snippets += ran
    assert snippets
    await no_guests()
