import pytest

from orchestrator import Config, Orchestrator
from tests.orchestrating.provider import APIS, Provider


@pytest.fixture
async def orc(language):
    """An orchestrator whose agents all write the language under test."""
    async with Orchestrator(Config(language=language)) as orc:
        yield orc


@pytest.fixture(params=APIS, ids=lambda api: api.model.partition(":")[0])
def provider(request, monkeypatch):
    provider = Provider(request.param)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    monkeypatch.setenv("OPENAI_API_KEY", "for-loopback")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "for-loopback")
    monkeypatch.setenv("ORCHESTRATOR_MODEL", provider.api.model)
    yield provider
    provider.close()
