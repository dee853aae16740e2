import asyncio
import gc
import subprocess
import sys
import threading

import anyio
import pytest

from sandbox import Limits, Sandbox, SandboxError
from sandbox._host.process import guest_process
from sandbox._wire import bounds
from tests.processes import SPIN, both_backends, guests, no_guests


@both_backends
async def test_a_snippet_gives_its_value_and_its_output(language, pick):
    async with Sandbox(language, functions={"add": lambda a, b: a + b}) as box:
        code = pick("total = add(x, 2); print('hi'); return total", "t = add(x, 2); print('hi'); t")
        result = await box.run(code, inputs={"x": 40})
    assert (result.value, result.output, result.error) == (42, "hi\n", None)
    assert box.isolation == "kernel"


@pytest.mark.parametrize(
    ("code", "value"),
    [("1 + 1", 2), ("x = 4\nx * 2\n", 8), ("return 1, nil, 'c'", [1, None, "c"]), ("", None)],
)
async def test_lua_needs_no_return(lua, code, value):
    result = await lua.run(code)
    assert (result.value, result.error) == (value, None)


async def test_variables_and_functions_last_even_after_an_error(box, pick):
    failed = await box.run(
        pick("n = 20; function f() return n + 1 end; error('x')", "n = 20\nf = lambda: n + 1\n1/0")
    )
    assert failed.error.kind == "runtime"
    assert (await box.run("f()")).value == 21


async def test_a_rehearsal_leaves_no_name_behind(language, pick):
    code = pick(
        "local found = 0 for _, name in ipairs{'tool', 'x', 'y'} do\n"
        "found = found + (rawget(_G, name) == nil and 0 or 1) end return found",
        "import builtins\nlen({'tool', 'x', 'y'} & {*globals(), *dir(builtins)})",
    )
    for _ in range(3):  # a server's first guest has had no rehearsal
        async with Sandbox(language) as box:
            assert (await box.run(code)).value == 0


async def test_a_python_snippets_value_is_not_kept_among_its_globals(python):
    await python.run("import asyncio\nawait asyncio.sleep(0, 1)")
    assert (await python.run("[name for name in globals() if name[0] != '_']")).value == ["asyncio"]


async def test_an_input_of_none_replaces_the_variable(box):
    await box.run("x = 1")
    assert (await box.run("x", inputs={"x": None})).value is None


async def test_sandboxes_share_neither_variables_nor_random_numbers(language, pick):
    draw = pick(
        "seen = mine; mine = 1; return {seen == nil, math.random(1 << 60)}",
        "import random\nfresh = 'mine' not in dir()\nmine = 1\n[fresh, random.random()]",
    )
    draws = []
    for _ in range(3):
        async with Sandbox(language) as box:
            draws.append((await box.run(draw)).value)
    assert all(fresh for fresh, _ in draws)
    assert len({number for _, number in draws}) == 3


async def test_concurrent_runs_on_one_sandbox_take_turns(box):
    await box.run("n = 0")
    await anyio.gather(*(box.run("n = n + 1") for _ in range(20)))
    assert (await box.run("n")).value == 20


async def test_closing_ends_the_process_and_refuses_more_runs(language):
    await no_guests()
    async with Sandbox(language) as box:
        await box.run("1")
        assert len(guests()) == 1
    await no_guests()
    with pytest.raises(SandboxError, match="closed"):
        await box.run("1")


async def test_the_blocking_form_works_inside_a_running_loop(language):
    with Sandbox(language) as box:
        assert box.run_sync("1 + 1").value == 2


def test_without_async_with_a_sandbox_outlives_the_callers_loops():
    async def loop_id():
        return id(asyncio.get_running_loop())

    box = Sandbox("lua", functions={"loop_id": loop_id})
    first = asyncio.run(box.run("kept = loop_id(); return kept")).value
    assert anyio.run(box.run, "return {kept, loop_id()}", backend="trio").value == [first, first]
    box.close()


def test_closing_from_another_thread_ends_a_run():
    started = threading.Event()
    box = Sandbox("lua", functions={"started": started.set})
    threading.Thread(target=lambda: (started.wait(), box.close())).start()
    with pytest.raises(SandboxError, match="closed"):
        box.run_sync("started(); " + SPIN["lua"])


def test_a_blocking_call_from_an_async_function_is_refused_and_does_not_hang():
    async def nested():
        return Sandbox("lua").run_sync("1").value

    with Sandbox("lua", functions={"nested": nested}) as box:
        assert "use the `await` form" in box.run_sync("nested()").error.message


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sandbox("ruby"), "'lua' or 'python'"),
        (lambda: Sandbox("lua", isolation="none"), "'kernel' or 'process'"),
        (lambda: Sandbox("lua", allow_imports=["numpy"]), "is for Python"),
        (lambda: Sandbox("python", allow_imports="numpy"), "a list of names"),
        (lambda: Sandbox("lua", functions={"end": print}), "keyword in Lua"),
        (lambda: Sandbox("python", functions={"a-b": print}), "not a valid name"),
        (lambda: Sandbox("lua", functions={"f": 3}), "must be a function"),
        (lambda: Limits(timeout=-1), "timeout must be"),
        (lambda: Limits(memory=256), "bytes"),
        (lambda: Sandbox("lua").run_sync(b"1"), "must be text"),
        (lambda: Sandbox("lua").run_sync("1", inputs={"x": object()}), "type object"),
        (lambda: Sandbox("lua").run_sync("1", inputs={"a b": 1}), "needs a name"),
    ],
)
def test_misuse_by_the_host_raises(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_module_that_is_not_installed_is_named():
    with pytest.raises(SandboxError, match=r"allow_imports names 'no_such_module'.*Install it"):
        Sandbox("python", allow_imports=["no_such_module"]).run_sync("1")


def test_windows_is_pointed_to_wsl(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(SandboxError, match="WSL"):
        Sandbox("lua")


def test_where_the_kernel_cannot_confine_a_guest_only_an_explicit_choice_runs_one(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(SandboxError, match=r'Linux container.*isolation="process"'):
        Sandbox("lua")
    assert Sandbox("lua", isolation="process").isolation == "process"


def test_sandboxes_are_not_held_to_the_soft_limit_on_descriptors():
    program = """
import resource, sandbox
resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
boxes = [sandbox.Sandbox("lua") for _ in range(150)]
print(sum(box.run_sync("1").value for box in boxes))
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"150\n"


async def test_past_the_cap_a_sandbox_is_refused_until_one_closes(monkeypatch):
    # Collect the sandboxes that other tests left open, so that the count below is stable.
    gc.collect()
    monkeypatch.setattr(bounds, "PROCESSES", len(guest_process._live) + 1)
    async with Sandbox("lua"):
        with pytest.raises(SandboxError, match="close some"):
            await Sandbox("lua").run("1")
    async with Sandbox("lua") as box:
        assert (await box.run("1")).value == 1
