"""A call below a queued agent pauses the whole tree, which goes on in any process."""

import anyio
import psutil
import pytest

from orchestrator import Budget, Orchestrator, OrchestratorError, Stream
from tests.processes import UNSAVED, alive, guests, until
from tests.store.helpers import child, runs, sql
from tests.temporal.fleet import QUICK_TO_MISS, call, long_lived, workers_on
from tests.temporal.team import Puppet

PAY = "note('before'); finish(wire('Ada'))"
PATHS = {
    "fresh": (call("East", PAY), 2),
    "long-lived": (long_lived("East", PAY), 2),
    "two queues": (call("East", long_lived("West", call("Local", PAY))), 4),
}


async def approve(pipe, servers, request, context):
    async with Orchestrator(**servers) as orc:
        chat = await orc.resume(Puppet, request.conversation, context=context)
        assert chat.pending == [request]
        pipe.send(((await chat.approve(request.id)).value, chat.usage.requests))


@pytest.mark.parametrize("where", ["here", "in a new process"])
@pytest.mark.parametrize("path", PATHS)
async def test_an_approved_call_runs_once_and_nothing_is_repeated(orc, fleet, notes, path, where):
    script, agents = PATHS[path]
    chat = await orc.start(Puppet, context=notes.context, max_tree_agents=agents - 1)
    [request] = (await chat.call(script)).pending
    assert (request.tool, request.arguments) == ("wire", {"to": "Ada"})
    assert (request.conversation, notes.texts()) == (chat.id, ["before"])
    if where == "here":
        result = (await chat.approve(request.id)).value, chat.usage.requests
    else:
        await chat.stop()
        with child(approve, fleet.servers, request, notes.context) as process:
            result = process.pipe.recv()
    assert (result, notes.texts()) == (("sent to Ada", agents), ["before", "wired Ada"])
    left = f"SELECT id FROM orchestrator_calls WHERE run = '{chat.id}'"
    assert sql(fleet.servers["store"], left) == []


@pytest.mark.parametrize("reach", [call, long_lived])
async def test_a_worker_keeps_a_paused_agents_guest_until_the_chat_stops(orc, fleet, notes, reach):
    make, use = UNSAVED["lua"]
    earlier = set(guests(fleet.east))
    for ending in ("approve", "stop"):
        chat = await orc.start(Puppet, context=notes.context)
        [request] = (await chat.call(reach("East", f"{make}; wire('Ada'); finish({use})"))).pending
        [guest] = set(guests(fleet.east)) - earlier
        await until(lambda guest=guest: guest.status() == psutil.STATUS_STOPPED)
        if ending == "approve":
            assert (await chat.approve(request.id)).value == 1
        await chat.stop()
        await until(lambda guest=guest: not alive(guest))


async def test_a_worker_makes_an_approved_call_whose_snippet_cannot_resume(orc, fleet, notes):
    make, use = UNSAVED["lua"]
    earlier, chat = set(guests(fleet.east)), await orc.start(Puppet, context=notes.context)
    await chat.eval(f"id = AgentTool.start_link(East).value; AgentTool.call(id, '{make}')")
    [request] = (await chat.eval(f"""AgentTool.call(id, "{use}; wire('Ada')").value""")).pending
    [guest] = set(guests(fleet.east)) - earlier
    guest.kill()
    await until(lambda: not alive(guest))
    told = (await chat.approve(request.id)).value
    assert (told.startswith("Error (crashed)"), "-> sent to Ada" in told) == (True, True)
    assert notes.texts() == ["wired Ada"]


HESITANT = {
    "fresh": call("Hesitant", "finish(wire('Ada'))"),
    "long-lived": long_lived("Hesitant", "finish(wire('Ada'))"),
    "two queues": call("East", call("Hesitant", "finish(wire('Ada'))")),
}


@pytest.mark.parametrize("path", HESITANT)
async def test_a_request_stays_pending_until_a_worker_has_begun_its_call(orc, notes, path):
    chat = await orc.start(Puppet, context=notes.context)
    [request] = (await chat.call(HESITANT[path])).pending
    notes.release("fail")
    assert "not now" in (await chat.approve(request.id)).reason.message
    assert chat.pending == [request]
    notes.withdraw("fail")
    notes.release("stall")
    async with Stream(chat.approve, request.id):
        await notes.until("waiting for nothing")
    notes.withdraw("stall")
    assert chat.pending == [request]
    await chat.stop()
    chat = await orc.resume(Puppet, chat.id, context=notes.context)
    assert (await chat.approve(request.id)).value == "sent to Ada"
    assert notes.texts().count("wired Ada") == 1


async def test_no_timeout_runs_until_a_worker_has_begun_the_approved_call(orc, notes):
    chat = await orc.start(Puppet, context=notes.context, sandbox_timeout=4)
    [request] = (await chat.call(HESITANT["fresh"])).pending
    notes.release("stall")
    async with Stream(chat.approve, request.id) as stream:
        await notes.until("waiting for nothing")
        await anyio.sleep(4)
        notes.release("nothing")
        async for _ in stream:
            pass
    assert stream.outcome.value == "sent to Ada"


async def test_a_call_that_is_cut_off_on_a_worker_is_no_longer_pending(orc, notes):
    chat = await orc.start(Puppet, context=notes.context)
    [request] = (await chat.call(call("Hesitant", "wait_for('ever')"))).pending
    async with Stream(chat.approve, request.id) as stream:
        await notes.until("waiting for ever")
    await notes.until("gave up on ever")
    assert chat.pending == []
    assert "wait_for was cut off. It had begun" in stream.outcome.reason.message


@pytest.mark.parametrize("reach", [call, long_lived])
async def test_a_question_and_a_denial_reach_the_snippet(orc, notes, reach):
    script = "finish{HumanTool.ask('To whom?'), select(2, pcall(wire, 'Ada'))}"
    chat = await orc.start(Puppet, context=notes.context)
    [question] = (await chat.call(call("East", reach("West", script)))).pending
    assert (question.kind, question.arguments) == ("question", {"question": "To whom?"})
    await chat.stop()
    chat = await orc.resume(Puppet, chat.id, context=notes.context)
    [request] = (await chat.answer(question.id, "Ada.")).pending
    answer, error = (await chat.deny(request.id, "not today")).value
    assert (answer, error.endswith("wire: not today"), notes.texts()) == ("Ada.", True, [])


async def test_a_contract_is_approved_before_it_is_sent_and_is_counted_once(orc, notes):
    chat = await orc.start(Puppet, context=notes.context)
    [first] = (await chat.eval("Treasurer.pay('Ada')")).pending
    assert (first.tool, first.arguments, notes.texts()) == ("Treasurer.pay", {"to": "Ada"}, [])
    [second] = (await chat.approve(first.id)).pending
    assert (second.agent, second.tool) == ("Treasurer", "wire")
    assert "sent to Ada" in (await chat.approve(second.id)).value
    assert notes.texts() == ["wrote the task", "wired Ada"]


async def test_two_queued_calls_pause_and_are_answered_in_either_order(orc, notes):
    script = """AgentTool.parallel{{East, "finish(wire('Ada'))"}, {West, "finish(wire('Bob'))"}}"""
    chat = await orc.start(Puppet, context=notes.context)
    ada, bob = (await chat.eval(f"{script}.value")).pending
    assert (await chat.approve(bob.id)).pending == [ada]
    assert (await chat.approve(ada.id)).value == ["sent to Ada", "sent to Bob"]
    assert notes.texts() == ["wired Bob", "wired Ada"]


async def test_a_new_message_denies_what_a_queued_agent_waits_for(orc, notes):
    chat = await orc.start(Puppet, context=notes.context)
    await chat.eval("id = AgentTool.start_link(East).value; AgentTool.call(id, 'n = 1')")
    [request] = (await chat.eval("""AgentTool.call(id, "n = 2; wire('Ada')")""")).pending
    assert (await chat.eval("AgentTool.call(id, 'finish(n)').value")).value == 1
    with pytest.raises(OrchestratorError, match="is pending"):
        await chat.approve(request.id)
    assert notes.texts() == []


async def test_another_worker_resumes_after_the_approval(temporal, store, notes):
    async with Orchestrator(temporal=temporal, store=store) as orc:
        with workers_on(temporal, store, "pool", options=QUICK_TO_MISS) as [first]:
            chats = [await orc.start(Puppet, context=notes.context) for _ in range(2)]
            for chat, reach in zip(chats, (call, long_lived), strict=True):
                assert (await chat.call(reach("Pool", PAY))).pending
        with workers_on(temporal, store, "pool", options=QUICK_TO_MISS) as [second]:
            # Both go at once, because each may wait five seconds for the dead worker.
            outcomes = await anyio.gather(*(chat.approve(chat.pending[0].id) for chat in chats))
    assert [outcome.value for outcome in outcomes] == ["sent to Ada"] * 2
    assert notes.all() == [(first.pid, "before")] * 2 + [(second.pid, "wired Ada")] * 2


@pytest.mark.parametrize("reach", [call, long_lived])
async def test_the_callers_on_approval_decides_for_the_workers(fleet, notes, reach):
    asked = []

    def decide(request):
        asked.append(request.arguments["to"])
        return asked[-1] == "Ada" or "a stranger"

    script = call("East", reach("West", "wire('Ada'); finish(select(2, pcall(wire, 'Eve')))"))
    async with Orchestrator(**fleet.servers, on_approval=decide) as orc:
        outcome = await orc.execute(Puppet, script, context=notes.context)
    assert outcome.value.endswith("wire: a stranger")
    assert (asked, notes.texts(), outcome.usage.requests) == (["Ada", "Eve"], ["wired Ada"], 3)


async def test_a_submitted_run_pauses_and_is_resumed(orc, fleet, notes):
    handle = await orc.submit(Puppet, call("West", PAY), queue="east", context=notes.context)
    paused, store = await handle.result(), fleet.servers["store"]
    [request] = paused.pending
    chat = await orc.resume(Puppet, paused.conversation, context=notes.context)
    assert (chat.id, (await runs(store, "show", handle.id))["state"]) == (handle.id, "paused")
    assert (await chat.approve(request.id)).value == "sent to Ada"
    assert (notes.texts(), chat.usage.requests) == (["before", "wired Ada"], 2)
    assert (await runs(store, "show", handle.id))["state"] == "ok"


@pytest.mark.parametrize(
    ("limit", "used"), [({"max_tree_agents": 3}, 3), ({"budget": Budget(max_tokens=30)}, 30)]
)
async def test_limits_count_what_came_before_the_pause_once(orc, notes, limit, used):
    script = """
        AgentTool.call(Local, 'finish(1)'); wire('Ada')
        local ok, outcome = 0, AgentTool.call(West, 'finish(1)')
        while outcome.ok do ok, outcome = ok + 1, AgentTool.call(West, 'finish(1)') end
        finish{ok, outcome.reason.used}
    """
    paused = await orc.eval(Puppet, call("East", script), context=notes.context, **limit)
    chat = await orc.resume(Puppet, paused.conversation, context=notes.context)
    assert (await chat.approve(paused.pending[0].id)).value == [1, used]


async def test_a_cast_to_a_queued_agent_cannot_pause(orc, notes):
    script = """
        id = AgentTool.start_link(East, "_, error = pcall(wire, 'Ada')").value
        return AgentTool.call(id, "finish(error)").value
    """
    assert (
        "nobody waits for a cast" in (await orc.eval(Puppet, script, context=notes.context)).value
    )
    assert notes.texts() == []
