import pytest

from sandbox import Sandbox
from tests.recording import Sessions


@pytest.fixture
async def box(language):
    async with Sandbox(language) as box:
        yield box


@pytest.fixture
async def lua():
    async with Sandbox("lua") as box:
        yield box


@pytest.fixture
async def python():
    async with Sandbox("python") as box:
        yield box


@pytest.fixture
async def sessions(language):
    async with Sessions(language) as sessions:
        yield sessions
