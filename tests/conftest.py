import gc
import os

import pytest


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["lua", "python"])
def language(request):
    return request.param


@pytest.fixture
def pick(language):
    """Choose the snippet for the language under test."""
    return lambda lua, python: lua if language == "lua" else python


@pytest.fixture(autouse=True)
def no_real_providers(monkeypatch):
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_AUTH_TOKEN")) or name == "ORCHESTRATOR_MODEL":
            monkeypatch.delenv(name)


def pytest_collection_finish():
    # A full collection over everything that the tests import can outlast their short deadlines.
    gc.freeze()
