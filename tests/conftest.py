import gc
import os
from collections import Counter

import pytest

from tests import servers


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
        if servers.points_elsewhere(name):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def postgres():
    with servers.Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def temporal():
    with servers.temporal() as server:
        yield server.address


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """The URL of an empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/agents.db"
    return request.getfixturevalue("postgres").new_database()


def pytest_terminal_summary(terminalreporter):
    """One line for each reason, where pytest would give one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{reason} ({count} tests)", yellow=True)


def pytest_collection_finish():
    # A full collection over everything that the tests import can outlast their short deadlines.
    gc.freeze()
