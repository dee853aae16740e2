"""`parallel_map` and `parallel_find`, and the host's bounds on calls in flight."""

import threading
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from sandbox import Limits, Sandbox, sequential
from tests.processes import until


class Host:
    """Functions that wait for one another, so that a snippet ends only if its calls overlap."""

    def __init__(self):
        self.begun, self.cancelled, self.running, self.most = [], [], 0, 0
        self._meetings = {}
        self._hanging = anyio.Event()

    async def meet(self, value, party: int):
        """Return `value` once `party` calls are here."""
        self.begun.append(value)
        waiting = self._meetings.setdefault(party, [])
        waiting.append(mine := anyio.Event())
        if len(waiting) == party:
            for event in reversed(self._meetings.pop(party)):
                event.set()
        self.running += 1
        self.most = max(self.most, self.running)
        await mine.wait()
        await anyio.lowlevel.checkpoint()
        self.running -= 1
        return value

    async def hang(self, value):
        self.begun.append(value)
        self._hanging.set()
        try:
            await anyio.sleep_forever()
        finally:
            self.cancelled.append(value)

    async def after_a_hang(self, value):
        await self._hanging.wait()
        if value == "fail":
            raise ValueError("no such order")
        return value

    async def until_cancelled(self):
        await until(lambda: self.cancelled)
        return self.cancelled

    async def echo(self, value):
        return value

    @asynccontextmanager
    async def box(self, language, **limits):
        functions = {name: getattr(self, name) for name in vars(Host) if name[0] != "_"}
        limits = Limits(**{"timeout": 20, **limits})
        async with Sandbox(language, functions=functions, limits=limits) as box:
            yield box

    async def run(self, language, code, **limits):
        async with self.box(language, **limits) as box:
            return await box.run(code, inputs={"numbers": list(range(1, 49))})

    async def value(self, language, code, **limits):
        result = await self.run(language, code, **limits)
        assert result.error is None
        return result.value


@pytest.fixture
def host():
    return Host()


async def test_results_keep_the_order_of_the_items(host, language, pick):
    code = pick(
        "parallel_map(function(n) return 2 * meet(n, 3) end, {1, 2, 3})",
        "parallel_map(lambda n: 2 * meet(n, 3), [1, 2, 3])",
    )
    assert await host.value(language, code) == [2, 4, 6]


async def test_a_tool_can_be_the_function(host, language):
    assert await host.value(language, "parallel_map(echo, numbers)") == list(range(1, 49))


@pytest.mark.parametrize(
    ("limit", "limits", "most"),
    [(", 4", {}, 4), ("", {}, 16), (", 1000", {}, 16), (", 1000", {"max_concurrent_calls": 3}, 3)],
)
async def test_no_more_calls_run_than_either_limit_allows(
    host, language, pick, limit, limits, most
):
    function = pick("function(n) return meet(n, %d) end", "lambda n: meet(n, %d)") % most
    code = f"parallel_map({function}, numbers{limit})"
    assert await host.value(language, code, **limits) == list(range(1, 49))
    assert host.most == most


async def test_calls_overlap_at_any_depth(host, language, pick):
    code = pick(
        """
        local function cell(row, column) return select(2, pcall(meet, row * column, 6)) end
        return parallel_map(function(row)
          return parallel_map(function(column) return cell(row, column) end, {1, 10})
        end, {1, 2, 3})
        """,
        "parallel_map(lambda row: parallel_map("
        "lambda column: sum(meet(row * column, 6) for _ in [1]), [1, 10]), [1, 2, 3])",
    )
    assert await host.value(language, code) == [[1, 10], [2, 20], [3, 30]]


async def test_the_first_error_cancels_the_rest_and_names_its_line(host, language, pick):
    code = pick(
        "function job(n)\n if n == 2 then\n after_a_hang('fail') end\n hang(n)\nend\n"
        "parallel_map(job, {1, 2, 3}, 2)",
        "def job(n):\n if n == 2:\n  after_a_hang('fail')\n hang(n)\n"
        "parallel_map(job, [1, 2, 3], 2)",
    )
    error = (await host.run(language, code)).error
    assert (error.line, error.message.splitlines()[0]) == (3, "ValueError: no such order")
    assert host.begun == host.cancelled == [1]


async def test_a_snippet_goes_on_after_it_has_caught_the_error(host, language, pick):
    code = pick(
        "pcall(parallel_map, function(f) f('fail') end, {hang, after_a_hang})\n"
        "return until_cancelled()",
        "try: parallel_map(lambda f: f('fail'), [hang, after_a_hang])\n"
        "except ValueError: pass\nuntil_cancelled()",
    )
    assert await host.value(language, code) == ["fail"]


async def test_find_gives_the_first_truthy_result_and_cancels_the_others(host, language, pick):
    code = pick(
        "local jobs = {function() return echo(false) end, function() hang('slow') end,"
        " function() return after_a_hang('found') end}\n"
        "return {parallel_find(function(job) return job() end, jobs), until_cancelled()}",
        "jobs = [lambda: echo(False), lambda: hang('slow'), lambda: after_a_hang('found')]\n"
        "[parallel_find(lambda job: job(), jobs), until_cancelled()]",
    )
    assert await host.value(language, code) == ["found", ["slow"]]


async def test_nothing_to_find_and_nothing_to_map(host, language, pick):
    assert (
        await host.value(language, pick("parallel_find(echo, {false})", "parallel_find(echo, [0])"))
        is None
    )
    assert (
        await host.value(language, pick("parallel_map(echo, {})", "parallel_map(echo, [])")) == []
    )


async def test_a_result_that_is_missing_keeps_its_place(host, language, pick):
    code = pick("parallel_map(echo, {1, json.null, 3})", "parallel_map(echo, [1, None, 3])")
    assert await host.value(language, code) == [1, None, 3]


async def test_a_timeout_ends_every_call_in_flight(host, language, pick):
    async with host.box(language, timeout=1) as box:
        result = await box.run(pick("parallel_map(hang, {1, 2})", "parallel_map(hang, [1, 2])"))
        assert (result.error.kind, sorted(host.cancelled)) == ("timeout", [1, 2])
        assert (await box.run("echo(5)")).value == 5


@pytest.mark.parametrize("arguments", ["numbers, echo", "echo, 5", "echo, numbers, 0"])
async def test_wrong_arguments_are_named(host, language, arguments):
    assert "parallel_map" in (await host.run(language, f"parallel_map({arguments})")).error.message


async def test_the_snippets_own_function_or_a_tool_comes_first(language, pick):
    async with Sandbox(language, functions={"parallel_find": lambda: "tool"}) as box:
        await box.run(
            pick("function parallel_map() return 'own' end", "parallel_map = lambda: 'own'")
        )
        assert (await box.run("parallel_map(), parallel_find()")).value == ["own", "tool"]


async def test_lua_refuses_a_map_of_items(host):
    error = (await host.run("lua", "parallel_map(echo, {a = 1})")).error
    assert "needs a list, and this table has the key a" in error.message


async def test_a_lua_coroutine_inside_a_task_overlaps_its_calls(host):
    code = """
        return parallel_map(function(n)
          local total = 0
          for x in coroutine.wrap(function()
            coroutine.yield(meet(n, 2))
            coroutine.yield(meet(10 * n, 2))
          end) do total = total + x end
          return total
        end, {1, 2})
    """
    assert await host.value("lua", code) == [11, 22]


async def test_a_lua_coroutine_can_hold_a_parallel_map(host):
    code = """
        local pages = coroutine.wrap(function()
          for page = 1, 2 do
            coroutine.yield(parallel_map(function(n) return meet(page * n, 2) end, {1, 10}))
          end
        end)
        return {pages(), pages()}
    """
    assert await host.value("lua", code) == [[1, 10], [2, 20]]


async def test_another_task_cannot_resume_a_coroutine_that_waits_for_the_host(host):
    code = """
        local shared = coroutine.create(function() return echo("mine") end)
        return parallel_map(function()
          return {coroutine.status(shared), coroutine.resume(shared)}
        end, {1, 2})
    """
    assert await host.value("lua", code) == [
        ["suspended", True, "mine"],
        ["normal", False, "cannot resume non-suspended coroutine"],
    ]


async def test_where_lua_cannot_yield_each_call_still_gets_its_own_answer(host):
    code = """
        return parallel_map(function(word)
          word = echo(word)
          return (word:gsub(".", function(letter)
            return table.concat(parallel_map(echo, {letter, echo(letter:upper())}))
          end))
        end, {"ab", "cd", "ef"})
    """
    assert await host.value("lua", code) == ["aAbB", "cCdD", "eEfF"]


async def test_a_lua_task_cannot_yield_to_its_caller(host):
    error = (await host.run("lua", "parallel_map(coroutine.yield, {1})")).error
    assert "attempt to yield across parallel_map" in error.message


async def test_a_cancelled_thread_keeps_its_slot_until_it_ends(language, pick):
    begun, ended, release = threading.Event(), threading.Event(), threading.Event()
    order = []

    def slow():
        begun.set()
        release.wait()
        order.append("slow")
        ended.set()

    async def quick():
        await until(begun.is_set)
        return True

    async def first():
        await anyio.wait_all_tasks_blocked()
        order.append("first")
        release.set()
        await until(lambda: "second" in order)

    async def second():
        order.append("second")

    code = pick(
        "local function call(f) return f() end\n"
        "parallel_find(call, {slow, quick}) parallel_map(call, {first, second})",
        "parallel_find(lambda f: f(), [slow, quick]); parallel_map(lambda f: f(), [first, second])",
    )
    functions = {f.__name__: f for f in (slow, quick, first, second)}
    async with Sandbox(language, functions=functions, limits=Limits(max_concurrent_calls=2)) as box:
        assert (await box.run(code)).error is None
    assert order == ["first", "slow", "second"]


class Ledger:
    def __init__(self):
        self.total = 0

    @sequential
    async def add(self, amount: int, step: int = 1):
        before = self.total
        await anyio.sleep(0.001)
        self.total = before + amount * step


@pytest.mark.parametrize("wrap", [lambda add: add, lambda add: partial(add, step=1)])
async def test_a_sequential_tool_overlaps_itself_in_no_sandbox_on_any_loop(language, wrap):
    ledger, code, inputs = Ledger(), "parallel_map(add, numbers)", {"numbers": [1] * 20}

    def on_the_background_loop():
        with Sandbox(language, functions={"add": wrap(ledger.add)}) as box:
            box.run_sync(code, inputs=inputs)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, on_the_background_loop)
        async with Sandbox(language, functions={"add": wrap(ledger.add)}) as box:
            assert (await box.run(code, inputs=inputs)).error is None
    assert ledger.total == 40


async def test_a_sequential_tool_waits_for_the_thread_that_a_timeout_left(language):
    release, order = threading.Event(), []

    @sequential
    def write(name: str):
        release.wait()
        order.append(name)

    async with Sandbox(language, functions={"write": write}, limits=Limits(timeout=0.3)) as box:
        await box.run("write('abandoned')")
        await box.run("write('never begun')")
        release.set()
        assert (await box.run("write('next')")).error is None
    assert order == ["abandoned", "next"]


async def test_a_sequential_tool_that_reaches_itself_is_an_error(language):
    @sequential
    async def outer():
        async with Sandbox(language, functions={"outer": outer}) as box:
            return (await box.run("outer()")).error.message

    async with Sandbox(language, functions={"outer": outer}) as box:
        assert "cannot be called from inside itself" in (await box.run("outer()")).value


@pytest.mark.parametrize("value", [0, 1.5, None, 10_001])
def test_the_limit_must_be_a_whole_number(value):
    with pytest.raises(ValueError, match="max_concurrent_calls"):
        Limits(max_concurrent_calls=value)
