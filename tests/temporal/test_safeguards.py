"""Exposure to untrusted data, the limits on tools and secrets all hold across a queue."""

import runpy

import pytest

from orchestrator import Agent, ConfigError, Orchestrator, delegate_to
from tests.temporal.fleet import call, workers_on
from tests.temporal.team import Puppet

FILE = '''
from orchestrator import Agent, Config, needs_approval, tool
from orchestrator.testing import ScriptedModel, code

secrets = ["k3y"]

class Clerk(Agent):
    """Runs its task as a snippet."""
    tools = [
        tool(lambda: "mail", name="inbox", untrusted=True),
        needs_approval(tool(lambda: "sent", name="send", max_calls=3), after_untrusted=True),
        tool(lambda: "the k3y", name="settings"),
    ]
    config = Config(model=ScriptedModel(lambda request: code(request.task)), max_retries=0)

class Judge(Clerk):
    """Does the same, and answers yes or no."""
    returns = bool
'''


@pytest.fixture(scope="module")
def servers(temporal, tmp_path_factory):
    folder = tmp_path_factory.mktemp("safeguards")
    (file := folder / "clerks.py").write_text(FILE)
    store, team = f"sqlite:///{folder}/agents.db", runpy.run_path(file)

    class Lead(Agent):
        """Delegates."""

        tools = team["Clerk"].tools
        agents = [delegate_to(team[name], queue="guarded") for name in ("Clerk", "Judge")]

    with workers_on(temporal, store, "guarded", file=file):
        yield Lead, team["Clerk"], {"temporal": temporal, "store": store}


@pytest.fixture
async def run(servers):
    lead, _, addresses = servers
    async with Orchestrator(**addresses, secrets=["k3y"]) as orc:
        yield lambda script: orc.eval(lead, script)


@pytest.mark.parametrize(
    "script",
    [
        "inbox() AgentTool.call(Clerk, 'send()')",
        "AgentTool.call(Clerk, 'finish(inbox())') send()",
        "AgentTool.call(Clerk, 'error(inbox())') send()",
    ],
)
async def test_exposure_crosses_in_both_directions(run, script):
    assert (await run(script)).pending[0].exposed_by == ["inbox"]


async def test_a_choice_crosses_alone(run):
    save = "f = io.open('a', 'w') f:write(inbox()) f:close()"
    outcome = await run(f"""
        local yes = AgentTool.call(Judge, "{save} finish(true)", {{}}, {{}})
        local failed = AgentTool.call(Judge, "error(inbox())")
        return {{send(), yes.value, #yes, failed.reason.message:find("mail") == nil}}""")
    assert outcome.value == ["sent", True, 2, True]


async def test_a_submitted_task_can_be_marked(servers):
    _, clerk, addresses = servers
    async with Orchestrator(**addresses) as orc:
        submitted = await orc.submit(clerk, "send()", queue="guarded", untrusted=True)
        assert (await submitted.result()).pending[0].exposed_by == ["the task"]


async def test_the_caller_and_its_workers_share_max_calls(run):
    outcome = await run("""
        send()
        local task, sent = {Clerk, "finish(send())"}, 0
        for _, r in ipairs(AgentTool.gather{task, task, task, task}) do
          sent = sent + (r.ok and 1 or 0)
        end
        return {sent, (pcall(send))}""")
    assert outcome.value == [2, False]


async def test_a_worker_hides_the_secrets_of_its_file(run):
    assert (await run("AgentTool.call(Clerk, 'finish(settings())').value")).value == "the [secret]"


async def test_a_worker_with_no_secrets_refuses_a_caller_that_has_some(fleet):
    async with Orchestrator(**fleet.servers, secrets=["k3y"]) as orc:
        with pytest.raises(ConfigError, match="list them in the worker's file"):
            await (await orc.submit(Puppet, "finish(1)", queue="east")).result()


async def test_corrections_and_an_approval_for_the_turn_reach_a_worker(orc, notes):
    chat = await orc.start(Puppet, context=notes.context)
    [request] = (await chat.eval(call("East", "wire('a') wire('b')"))).pending
    with pytest.raises(ConfigError, match="cannot be used"):
        await chat.approve(request.id, arguments={"to": []})
    assert (await chat.approve(request.id, arguments={"to": "c"}, for_turn=True)).ok
    assert notes.texts() == ["wired c", "wired b"]
