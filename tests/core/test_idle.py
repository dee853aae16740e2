"""Idle and paused guests are stopped and kept, as far as `max_idle_memory` has room for them."""

from functools import partial

import psutil
import pytest

from orchestrator import Config, ConfigError, Orchestrator, needs_approval
from orchestrator.testing import code
from tests.agents import agent
from tests.processes import UNSAVED, alive, guests, no_guests, until

MB = 2**20
LASTING = {"binding_scope": "conversation"}


def wire():
    return "sent"


def are_stopped(processes):
    return all(each.status() == psutil.STATUS_STOPPED for each in processes if alive(each))


@pytest.fixture(autouse=True)
async def only_its_own_guests():
    await no_guests()


@pytest.fixture
def new(language, tmp_path):
    return partial(Orchestrator, Config(language=language), store=f"sqlite:///{tmp_path}/a.db")


@pytest.mark.parametrize("is_stored", [False, True])
async def test_an_idle_guest_is_stopped_and_keeps_all_that_it_holds(new, language, is_stored):
    async with new(**({} if is_stored else {"store": None})) as orc:
        chat = await orc.start(agent(**LASTING))
        await chat.eval(UNSAVED[language].make)
        [guest] = guests()
        await until(lambda: are_stopped([guest]))
        assert ((await chat.eval(UNSAVED[language].use)).value, guests()) == (1, [guest])


async def test_the_least_recently_used_are_evicted_and_first_those_that_lose_nothing(
    language, pick
):
    # Each guest must have about the same size. glibc may keep a freed copy of up to 32 MB.
    ballast = pick("ballast = ('x'):rep(40 * 2^20)", "ballast = 'x' * (40 * 2**20)")
    lead = agent(**LASTING)

    async def parked(script):
        earlier, chat = set(guests()), await orc.start(lead)
        await chat.eval(f"{ballast}\n{script}")
        [guest] = set(guests()) - earlier
        await until(lambda: are_stopped([guest]))
        return chat, guest

    async with Orchestrator(Config(language=language)) as orc:
        _, sample = await parked("")
        room_for_two = int(2.5 * sample.memory_full_info().uss)
    async with Orchestrator(Config(language=language), max_idle_memory=room_for_two) as orc:
        _, precious = await parked(UNSAVED[language].make)
        chat, oldest_whole = await parked("n = 7")
        _, newest = await parked("")
        await until(lambda: not alive(oldest_whole))
        assert (alive(precious), alive(newest)) == (True, True)
        assert (await chat.eval("n")).value == 7


@pytest.mark.parametrize("value", [-1, 1.5, "1 GB", True])
async def test_a_bound_that_is_no_number_of_bytes_is_refused(value):
    with pytest.raises(ConfigError, match="max_idle_memory must be a number of bytes"):
        Orchestrator(max_idle_memory=value)


@pytest.fixture
def lead(language):
    """A tree that pauses with three guests, none of which a snapshot could stand in for."""
    make, use = UNSAVED[language]
    helper = agent("Helper", code(make), "Ready.", code(f"finish({use})"), **LASTING)
    paying = code(make), code(f"wire()\nfinish({use})"), "Lost."
    clerk = agent("Clerk", *paying, tools=[needs_approval(wire)])
    first = f"{make}\nid = AgentTool.start_link(Helper).value\nAgentTool.call(id, 'get ready')"
    second = f"finish(AgentTool.call(Clerk, 'pay').value + AgentTool.call(id, 'go').value + {use})"
    return agent("Lead", code(first), code(second), "Lost.", agents=[helper, clerk])


@pytest.mark.parametrize("is_stored", [False, True])
async def test_a_paused_tree_keeps_its_guests_for_a_resume(new, lead, is_stored):
    async with new(**({} if is_stored else {"store": None})) as orc:
        paused = await orc.execute(lead, "go")
        kept = guests()
        assert len(kept) == 3
        await until(lambda: are_stopped(kept))
        chat = await orc.resume(lead, paused.conversation)
        assert (await chat.approve(paused.pending[0].id)).value == 3
        await no_guests()


async def test_each_run_of_the_hosts_parallel_keeps_its_guests(new, lead):
    async with new() as orc:
        for request in (await orc.parallel([(lead, 1), (lead, 2)])).pending:
            chat = await orc.resume(lead, request.conversation)
            assert (await chat.approve(request.id)).value == 3
        await no_guests()


@pytest.mark.parametrize("ending", ["stop", "deny", "message", "close", "moved on", "settings"])
async def test_kept_guests_end_when_they_are_of_no_more_use(new, lead, ending):
    async with new() as orc:
        paused = await orc.execute(lead, "go")
        [request], kept = paused.pending, guests()
        if ending == "moved on":
            async with new() as other:
                await (await other.resume(lead, paused.conversation)).deny(request.id)
        if ending != "close":
            options = {"sandbox_memory": 300 * MB} if ending == "settings" else {}
            chat = await orc.resume(lead, paused.conversation, **options)
            if ending == "stop":
                await chat.stop()
            elif ending == "message":
                await chat.eval("1")
            elif ending != "moved on":
                await chat.deny(request.id)
            await until(lambda: not any(map(alive, kept)))
    await no_guests()


async def test_the_guests_of_a_paused_tree_count_towards_the_bound(new):
    clerk = agent(tools=[needs_approval(wire)])
    async with new(max_idle_memory=0) as orc:
        paused = await orc.eval(clerk, "x = 'it was '\nfinish(wire())")
        await no_guests()
        chat = await orc.resume(clerk, paused.conversation)
        assert (await chat.approve(paused.pending[0].id)).value == "sent"
