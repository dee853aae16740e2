from types import SimpleNamespace

import pytest

from orchestrator import Orchestrator
from tests.processes import guests
from tests.temporal.fleet import Notes, workers_on


@pytest.fixture(scope="package", params=["sqlite", "postgres"])
def fleet(request, temporal, tmp_path_factory):
    """Two workers that many tests share, one on the queue `east` and one on `west`."""
    if request.param == "sqlite":
        store = f"sqlite:///{tmp_path_factory.mktemp('fleet')}/agents.db"
    else:
        store = request.getfixturevalue("postgres").new_database()
    with workers_on(temporal, store, "east", "west") as (east, west):
        yield SimpleNamespace(servers={"temporal": temporal, "store": store}, east=east, west=west)


@pytest.fixture
async def orc(fleet):
    async with Orchestrator(**fleet.servers) as orc:
        yield orc


@pytest.fixture
def notes(tmp_path):
    return Notes(tmp_path)


@pytest.fixture
def new_guests(fleet):
    """Leaves out the guests that the workers keep for the paused trees of earlier tests."""
    earlier = {*guests(fleet.east), *guests(fleet.west)}
    return lambda: {*guests(fleet.east), *guests(fleet.west)} - earlier
