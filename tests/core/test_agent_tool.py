import anyio
import pytest

from orchestrator import Agent, Config, delegate_to
from orchestrator.testing import code
from tests.agents import Broken, Echo, Held, Memory, Shout, agent
from tests.processes import SPIN, guests, no_guests, until


@pytest.fixture
def held():
    return Held()


@pytest.fixture
def lead(held):
    agents = [Shout, Echo, Broken, Memory, held]
    return agent(agents=agents, tools=[held.until_waiting, held.release])


@pytest.fixture
def value(orc, lead, pick):
    async def value(lua, python=None, **settings):
        return (await orc.eval(lead, pick(lua, python or lua), **settings)).unwrap()

    return value


@pytest.fixture
def error(orc, lead, pick):
    async def error(lua, python=None, **settings):
        reason = (await orc.eval(lead, pick(lua, python or lua), **settings)).reason
        assert reason.error == "runtime"
        return reason.message

    return error


class TestOutcomes:
    async def test_an_ok_is_a_pair_with_fields(self, value):
        assert await value(
            "r = AgentTool.call(Shout, 'a')\n"
            "return {r[1], r[2], r.ok, r.value, r.reason == nil, r:unwrap()}",
            "status, v = r = AgentTool.call(Shout, 'a')\n"
            "[status, v, r.ok and bool(r), r.value, r.reason is None, r.unwrap()]",
        ) == ["ok", "A", True, "A", True, "A"]

    async def test_a_cancel_carries_its_reason_as_a_map(self, value, error):
        assert await value(
            "r = AgentTool.call(Broken, 'a')\nreturn {r[1], r.ok, r.value == nil, r.reason.error}",
            "r = AgentTool.call(Broken, 'a')\n[r[0], bool(r), r.value is None, r.reason['error']]",
        ) == ["cancel", False, True, "failed"]
        unwrap = "AgentTool.call(Broken, 'a'){}unwrap()"
        assert "cannot do a" in await error(unwrap.format(":"), unwrap.format("."))

    async def test_it_reaches_the_host_as_two_elements_also_with_no_value(self, value):
        assert await value("AgentTool.call(Echo)") == ["ok", None]
        assert await value("AgentTool.call(Echo, x)", inputs={"x": False}) == ["ok", False]

    async def test_it_is_still_an_outcome_after_a_restore(self, orc, lead, language):
        chat = await orc.start(lead, binding_scope="conversation", sandbox_timeout=0.3)
        await chat.eval("r = AgentTool.call(Shout, 'a'); who = Shout")
        assert (await chat.eval(SPIN[language])).reason.lost is None
        assert (await chat.eval("AgentTool.call(who, r.value)")).value == ["ok", "A"]

    async def test_a_result_that_is_not_data_is_a_cancel(self, orc):
        class Opaque(Agent):
            """Gives an object."""

            def handle(self, task):
                return object()

        status, reason = (await orc.eval(agent(agents=[Opaque]), "AgentTool.call(Opaque)")).value
        assert status == "cancel" and "type object" in reason["message"]


class TestCall:
    async def test_a_name_as_a_string_and_an_alias_work(self, orc):
        Lead = agent(agents=[delegate_to(Shout, alias="Loud")])
        assert (await orc.eval(Lead, "AgentTool.call('Loud', 'a').value")).value == "A"
        assert not await orc.eval(Lead, "AgentTool.call('Shout', 'a')")

    @pytest.mark.parametrize("name", ["Writer", "'Writer'"])
    async def test_an_unlisted_agent_does_not_exist_and_the_error_says_which_do(self, error, name):
        message = await error(f"AgentTool.call({name}, 'a')")
        assert "Your sub-agents are Shout, Echo, Broken, Memory and Held." in message

    async def test_a_refusal_can_be_caught(self, value):
        assert await value(
            "return not pcall(AgentTool.call, 'Writer', 'a')",
            "try: AgentTool.call('Writer', 'a')\nexcept Exception: caught = True\ncaught",
        )

    async def test_a_sub_agent_has_only_its_own_list(self, orc):
        Child = agent("Child", code("AgentTool.call('Shout', 'a')"), lambda r: r.last)
        outcome = await orc.eval(agent(agents=[Child, Shout]), "AgentTool.call(Child, 'go').value")
        assert "You have no sub-agents." in outcome.value

    async def test_each_call_is_to_a_fresh_agent(self, value):
        assert await value("AgentTool.call(Memory, 1)\nAgentTool.call(Memory, 2).value") == [2]


class TestLongLived:
    async def test_it_remembers_and_takes_its_messages_in_order(self, value):
        script = """
id = AgentTool.start_link(Memory, 1).value
sent = AgentTool.cast(id, 2)
AgentTool.cast(id, sent)
AgentTool.call(id, 4).value
"""
        assert await value(script) == [1, 2, "ok", 4]

    async def test_a_forged_id_and_a_stopped_one_are_refused(self, error):
        stopped = "id = AgentTool.start_link(Memory).value\nAgentTool.stop(id)\n"
        for setup in ("id = 'agent_0123'\n", stopped):
            for use in ("call(id, 'a')", "cast(id, 'a')", "stop(id)"):
                assert "running" in await error(f"{setup}AgentTool.{use}")

    @pytest.mark.parametrize("use", ["call(id, 'a')", "cast(id, 'a')", "stop(id)"])
    async def test_a_siblings_id_is_refused(self, orc, use):
        def steal(request):
            return code(f"id = '{request.task}'\nAgentTool.{use}")

        Thief = agent("Thief", steal, lambda request: request.last, agents=[Memory])
        script = (
            "id = AgentTool.start_link(Memory).value\nprint(AgentTool.call(Thief, id).value)\n"
            "AgentTool.call(id, 'mine').value"
        )
        outcome = await orc.eval(agent(agents=[Memory, Thief]), script)
        assert "Error" in outcome.output and outcome.value == ["mine"]

    async def test_start_link_raises_at_max_sub_agents_and_stop_frees_a_place(self, value, error):
        two = "a = AgentTool.start_link(Echo).value\nAgentTool.start_link(Echo)\n"
        third = "AgentTool.start_link(Echo).ok"
        assert "max_sub_agents" in await error(two + third, max_sub_agents=2)
        assert await value(two + "AgentTool.stop(a)\n" + third, max_sub_agents=2)

    async def test_a_stopped_one_holds_its_slot_while_its_turn_finishes(self, error):
        script = "AgentTool.stop(AgentTool.start_link(Held, 'wait').value)\n"
        assert "max_sub_agents" in await error(script * 3, max_sub_agents=2)

    async def test_cast_raises_when_the_queue_is_full(self, error):
        start = "id = AgentTool.start_link(Held, 'wait').value\n"
        assert "100 messages waiting" in await error(
            start + "for i = 1, 101 do AgentTool.cast(id, 'x') end",
            start + "for i in range(101): AgentTool.cast(id, 'x')",
        )

    async def test_stop_lets_the_running_turn_finish_and_drops_the_queue(self, orc, lead, held):
        chat = await orc.start(lead, binding_scope="conversation")
        script = "id = AgentTool.start_link(Held, 'wait').value\nAgentTool.cast(id, 'queued')\n"
        assert (await chat.eval(script + "finish(AgentTool.stop(id))")).value == "ok"
        await held.release()
        await until(lambda: held.finished)
        await chat.stop()
        assert (held.started, held.finished) == (["wait"], ["wait"])

    @pytest.mark.parametrize("scope", ["iteration", "turn"])
    async def test_it_stops_when_the_turn_that_started_it_ends(self, orc, lead, held, scope):
        chat = await orc.start(lead, binding_scope=scope)
        id = (
            await chat.eval("x = AgentTool.start_link(Held, 'wait')\nuntil_waiting()\nx.value")
        ).value
        assert held.cancelled == ["wait"]
        assert not await chat.eval("AgentTool.call(id, 'a')", inputs={"id": id})

    async def test_in_conversation_scope_it_lasts_until_its_starter_stops(self, orc):
        await no_guests()
        Child = agent(
            "Child", code("n = 1; finish(n)"), code("finish(n + 1)"), binding_scope="conversation"
        )
        chat = await orc.start(agent(agents=[Child]), binding_scope="conversation")
        await chat.eval("id = AgentTool.start_link(Child).value\nAgentTool.call(id, 'one')")
        assert (await chat.eval("AgentTool.call(id, 'two').value")).value == 2
        assert len(guests()) == 2
        await chat.stop()
        await no_guests()

    @pytest.mark.parametrize(("starters", "own"), [(0.2, 1000), (None, 0.2)])
    async def test_it_stops_when_idle_and_the_starters_setting_comes_first(
        self, orc, starters, own
    ):
        await no_guests()
        Child = agent("Child", code("finish(1)"), binding_scope="conversation", idle_timeout=own)
        Lead = agent(agents=[Child], binding_scope="conversation", sub_agent_idle_timeout=starters)
        chat = await orc.start(Lead)
        first = await chat.eval(
            "id = AgentTool.start_link(Child).value\nfinish(AgentTool.call(id, 'a'))"
        )
        assert first.value == ["ok", 1]
        await until(lambda: len(guests()) == 1)
        assert "running" in (await chat.eval("AgentTool.call(id, 'b')")).reason.message

    async def test_a_busy_one_is_not_idle(self, orc):
        class Slow(Agent):
            """Takes longer than it may be idle."""

            async def handle(self, task):
                await anyio.sleep(task)
                return task

        script = (
            "id = AgentTool.start_link(Slow).value\nAgentTool.call(id, 0.4)\n"
            "finish(AgentTool.call(id, 0))"
        )
        outcome = await orc.eval(agent(agents=[Slow]), script, sub_agent_idle_timeout=0.3)
        assert outcome.value == ["ok", 0]


class TestFanOut:
    async def test_parallel_runs_its_tasks_at_once_and_keeps_their_order(self, orc, pick):
        arrived, all_here = [], anyio.Event()

        class Meet(Agent):
            """Returns only when three are running."""

            async def handle(self, task):
                arrived.append(task)
                if len(arrived) == 3:
                    all_here.set()
                await all_here.wait()
                return task

        tasks = pick("{{Meet, 1}, {Meet}, {Meet, 3}}", "[(Meet, 1), (Meet, None), (Meet, 3)]")
        outcome = await orc.eval(agent(agents=[Meet]), f"AgentTool.parallel({tasks})")
        assert outcome.value == ["ok", [1, None, 3]]

    async def test_parallel_waits_for_all_and_gives_the_first_cancel(self, value, held):
        status, reason = await value(
            "AgentTool.parallel{{Broken, 'a'}, {Broken, 'b'}, {Held, 'c'}}",
            "AgentTool.parallel([(Broken, 'a'), (Broken, 'b'), (Held, 'c')])",
        )
        assert (status, held.finished) == ("cancel", ["c"])
        assert "cannot do a" in reason["message"]

    async def test_parallel_starts_nothing_if_one_is_unlisted_or_there_are_too_many(
        self, error, held
    ):
        assert "sub-agents are" in await error(
            "AgentTool.parallel{{Held, 'a'}, {Writer, 'b'}}",
            "AgentTool.parallel([(Held, 'a'), ('Writer', 'b')])",
        )
        assert "gather" in await error(
            "AgentTool.parallel{{Held, 'a'}, {Held, 'b'}}",
            "AgentTool.parallel([(Held, 'a'), (Held, 'b')])",
            max_sub_agents=1,
        )
        assert held.started == []

    async def test_parallels_own_timeout_stops_the_tasks_and_not_the_snippet(self, value, held):
        _, reason = await value(
            "AgentTool.parallel({{Held, 'wait'}}, 0.05)",
            "AgentTool.parallel([(Held, 'wait')], timeout=0.05)",
        )
        assert (reason["error"], held.cancelled) == ("timeout", ["wait"])

    async def test_parallel_calls_to_one_agent_share_no_history_or_variables(self, orc, pick):
        def remember(request):
            return code(
                pick("before = mine\n", "before = 'mine' in dir()\n") + f"mine = {request.task}"
            )

        def recall(request):
            report = pick("finish{{mine, not before, {}}}", "finish([mine, not before, {}])")
            return code(report.format(len(request.messages)))

        tasks = pick("{{Child, 1}, {Child, 2}, {Child, 3}}", "[(Child, n) for n in (1, 2, 3)]")
        Lead = agent(agents=[agent("Child", remember, recall)])
        outcome = await orc.eval(Lead, f"AgentTool.parallel({tasks}).value")
        assert outcome.value == [[1, True, 3], [2, True, 3], [3, True, 3]]

    async def test_gather_takes_any_number_a_few_at_a_time_and_loses_nothing(self, orc, pick):
        running, peaks = set(), []

        class Odd(Agent):
            """Fails on even numbers."""

            async def handle(self, task):
                running.add(task)
                peaks.append(len(running))
                await anyio.wait_all_tasks_blocked()
                running.remove(task)
                return task // (task % 2)

        script = pick(
            "tasks, out = {}, {}\nfor i = 1, 7 do tasks[i] = {Odd, i} end\n"
            "for i, r in ipairs(AgentTool.gather(tasks)) do\n"
            "out[i] = r.value or r.reason.error end\nout",
            "rs = AgentTool.gather([(Odd, i) for i in range(1, 8)])\n"
            "[r.value or r.reason['error'] for r in rs]",
        )
        outcome = await orc.eval(agent(agents=[Odd]), script, max_sub_agents=3)
        assert outcome.value == [1, "failed", 3, "failed", 5, "failed", 7]
        assert max(peaks) == 3


async def test_a_result_that_lua_cannot_hold_costs_gather_only_that_result(orc):
    Lead = agent(agents=[Echo, agent("Huge", code("finish(2**70)"), language="python")])
    outcome = await orc.eval(Lead, "AgentTool.gather{{Echo, 1}, {Huge, 1}}", language="lua")
    assert [status for status, _ in outcome.value] == ["ok", "cancel"]


class TestChains:
    async def test_pipeline_feeds_each_result_to_the_next_step(self, value):
        assert await value(
            "AgentTool.pipeline{{Shout, 'a'}, {Echo, function(prev) return prev .. 'b' end}}",
            "AgentTool.pipeline([(Shout, 'a'), (Echo, lambda prev: prev + 'b')])",
        ) == ["ok", "Ab"]

    async def test_pipeline_halts_at_a_cancel_and_checks_every_agent_first(
        self, value, error, held
    ):
        assert not await value(
            "AgentTool.pipeline{{Broken, 'a'}, {Held, 'b'}}.ok",
            "AgentTool.pipeline([(Broken, 'a'), (Held, 'b')]).ok",
        )
        assert "sub-agents are" in await error(
            "AgentTool.pipeline{{Held, 'a'}, {Writer, 'b'}}",
            "AgentTool.pipeline([(Held, 'a'), ('Writer', 'b')])",
        )
        assert held.started == []

    @pytest.mark.parametrize("name", ["then", "and_then"])
    async def test_then_chains_after_an_ok_and_passes_a_cancel_through(
        self, value, held, pick, name
    ):
        then = pick(f"AgentTool['{name}']", f"AgentTool.{name}")
        more = pick("function(v) return v .. '!' end", "lambda v: v + '!'")
        assert await value(f"{then}(AgentTool.call(Shout, 'a'), Echo, {more}).value") == "A!"
        status, reason = await value(f"{then}(AgentTool.call(Broken, 'a'), Held, {more})")
        assert (status, reason["error"], held.started) == ("cancel", "failed", [])


class TestTreeLimits:
    @staticmethod
    def recursive(**settings):
        Deep = agent("Deep", code("finish(AgentTool.call(Deep, 'go'))"), **settings)
        Deep.agents = [Deep]
        return Deep

    async def test_recursion_ends_at_max_depth(self, orc):
        Deep = self.recursive()
        outcome = await orc.execute(Deep, "go", max_depth=2)
        assert outcome.value[1][1][1]["error"] == "depth_exceeded"
        assert len(Deep.model.requests) == 3

    @pytest.mark.parametrize(("root", "own", "levels"), [(2, 9, 2), (9, 1, 1), (6, None, 6)])
    async def test_a_descendant_can_only_tighten_max_depth(self, orc, root, own, levels):
        Deep = self.recursive(**{"max_depth": own} if own else {})
        await orc.eval(agent(agents=[Deep]), "AgentTool.call(Deep, 'go')", max_depth=root)
        assert len(Deep.model.requests) == levels

    async def test_max_tree_agents_counts_every_level_and_starts_afresh_each_turn(self, orc, held):
        twice = "AgentTool.call(Held, 'a')\nfinish(AgentTool.call(Held, 'b'))"
        Child = agent("Child", code(twice), agents=[held], max_tree_agents=99)
        chat = await orc.start(agent(agents=[Child]), max_tree_agents=2)
        for turn in (1, 2):
            _, reason = (await chat.eval("AgentTool.call(Child, 'go').value")).value
            assert (reason["limit"], reason["allowed"]) == ("max_tree_agents", 2)
            assert held.started == ["a"] * turn


async def test_each_agent_writes_its_own_language(orc):
    class Lead(Agent):
        """Writes Lua."""

        agents = [agent("Child", code("finish([n * n for n in range(3)])"), language="python")]
        config = Config(language="lua")

    assert (await orc.eval(Lead, "#AgentTool.call(Child, 'go'):unwrap()")).value == 3
