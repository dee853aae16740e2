import gc
import importlib
import os
import signal
from collections import Counter
from pathlib import Path

import anyio
import pytest

from orchestrator import Config, Orchestrator
from orchestrator.testing import code
from sandbox import Sandbox
from tests import scheduling, servers
from tests.agents import agent
from tests.browser import browser, chromium  # noqa: F401  (importing a fixture here shares it)
from tests.cancelling import cancel  # noqa: F401  (importing a fixture here shares it)
from tests.provider import APIS, Provider, name_of
from tests.provider_streams import streaming  # noqa: F401  (importing a fixture here shares it)
from tests.tracing import traced  # noqa: F401  (importing a fixture here shares it)


@pytest.fixture(scope="module")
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


@pytest.fixture(scope="session", autouse=True)
def no_certificates(tmp_path_factory):
    """No test uses TLS, and each HTTP client would otherwise read all the machine's authorities."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("SSL_CERT_FILE", raising=False)
        patch.setenv("SSL_CERT_DIR", str(tmp_path_factory.mktemp("certificates")))
        yield


@pytest.fixture
async def orc(language):
    """An orchestrator whose agents all write the language under test."""
    async with Orchestrator(Config(language=language)) as orc:
        yield orc


@pytest.fixture(params=APIS, ids=name_of)
def provider(request, monkeypatch):
    provider = Provider(request.param)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", provider.url)
    for name in ("OPENAI", "ANTHROPIC", "GOOGLE"):
        monkeypatch.setenv(f"{name}_API_KEY", "for-loopback")
    monkeypatch.setenv("ORCHESTRATOR_MODEL", provider.api.model)
    yield provider
    provider.close()


@pytest.fixture(scope="session", autouse=True)
def warm_start():
    """Start the fork servers and do the first-use imports before any test.

    Otherwise the first test in each process would spend its short deadline on them.
    """
    importlib.import_module("jsonschema")

    async def run_a_snippet_in_each_kind_of_sandbox():
        for language in ("lua", "python"):
            async with Sandbox(language) as box, Orchestrator(Config(language=language)) as orc:
                await box.run("1")
                await orc.execute(agent("Lead", code("finish(1)")), "go")

    anyio.run(run_a_snippet_in_each_kind_of_sandbox)


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Have the garbage collector ignore what earlier files have imported or kept.

    A full collection over all of that can take longer than a test's short deadline.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def postgres():
    with servers.Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def temporal():
    with servers.temporal() as server:
        yield server.address


@pytest.fixture
def database(postgres):
    """The URL of an empty store on PostgreSQL."""
    return postgres.emptied_store()


@pytest.fixture
def new_database(postgres):
    """The URL of a PostgreSQL database with no tables, for tests that make or change those."""
    url = postgres.new_database()
    yield url
    # One that is dropped at once never reaches the disk, from which it would be slow to remove.
    postgres.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """The URL of an empty store. A test that uses it runs on SQLite and on PostgreSQL."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/agents.db"
    return request.getfixturevalue("database")


def pytest_configure():
    """Have every child process import this checkout, and load startup/sitecustomize.py."""
    tests = Path(__file__).parent
    folders = [tests / "startup", tests.parent, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(map(str, filter(None, folders))))


def pytest_sessionstart():
    # A shell starts a background job with Ctrl-C ignored, which child processes would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_xdist_auto_num_workers():
    return scheduling.process_count()


@pytest.hookimpl(trylast=True)  # after pytest has sorted the tests by their fixtures
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):  # only the processes that xdist starts have this
        scheduling.group_and_sort(items)


def pytest_terminal_summary(terminalreporter):
    """Summarise the skips with one line for each reason, where pytest gives one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{reason} ({count} tests)", yellow=True)


def pytest_collection_finish():
    gc.freeze()  # see `short_collections`
    # xdist's processes load startup/sitecustomize.py too. Their tests get the usual threshold back.
    gc.set_threshold(700)
