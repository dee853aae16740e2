import pytest

from tests.mcp.scripted_server import ScriptedServer


@pytest.fixture
def scripted():
    with ScriptedServer() as server:
        yield server
