"""An agent's imports load while its model writes."""

import pytest
from pydantic_ai import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from orchestrator import Agent, Config, ConfigError, Orchestrator
from orchestrator.testing import code
from tests.agents import agent
from tests.processes import guests, no_guests, until


async def test_imports_load_during_the_first_request_and_no_guest_starts(tmp_path, monkeypatch):
    flag = tmp_path / "flag"
    (tmp_path / "loaded_early.py").write_text(f"open({str(flag)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)

    async def model(messages, info):
        await until(flag.exists)
        return ModelResponse([TextPart(str(len(guests())))])

    class Lead(Agent):
        """You answer at once."""

        config = Config(
            model=FunctionModel(model), language="python", allow_imports=["loaded_early"]
        )

    await no_guests()
    async with Orchestrator() as orc:
        assert (await orc.execute(Lead, "Go.")).unwrap() == "0"


async def test_an_import_that_fails_is_reported_only_by_a_snippet(tmp_path, monkeypatch):
    (tmp_path / "never_loads.py").write_text("raise ValueError('broken')")
    monkeypatch.syspath_prepend(tmp_path)
    options = {"language": "python", "allow_imports": ["never_loads"]}
    async with Orchestrator() as orc:
        assert (await orc.execute(agent("Lead", "Done.", **options), "Go.")).unwrap() == "Done."
        with pytest.raises(ConfigError, match="'never_loads', which cannot be imported"):
            await orc.execute(agent("Lead", code("finish(1)"), **options), "Go.")
