"""A sandbox gets a process in bounded time, and a shortage fails only the run that meets it."""

import os
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import anyio
import pytest

from sandbox import Limits, Sandbox, SandboxError, SandboxUnavailable
from sandbox._host.process import fork_server, fork_servers
from sandbox.embedding import preload
from tests.processes import alive, both_backends, guests, no_guests, until

MORE_THAN_THE_SPARES = 5


@pytest.fixture
def sandbox_with(tmp_path, monkeypatch):
    """Make sandboxes that have a fork server of their own, which runs `source` as it loads.

    That source has the path `sandbox_with.flag` as `FLAG`.
    """
    name = f"module_{abs(hash(tmp_path))}"
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        header = f"import os, pathlib, time\nFLAG = pathlib.Path({str(make.flag)!r})\n"
        (tmp_path / f"{name}.py").write_text(header + textwrap.dedent(source))

    def make(source, **options):
        write(source)
        return Sandbox("python", allow_imports=[name], **options)

    make.flag, make.module, make.write = tmp_path / "flag", name, write
    return make


async def run_once(box):
    async with box:
        return (await box.run("1 + 1")).value


@both_backends
async def test_a_stopped_server_is_replaced_and_ends_with_its_last_guest(sandbox_with):
    await no_guests()
    async with sandbox_with("") as bystander:
        await bystander.run("def f(): return 7")
        server = guests()[0].parent()
        server.suspend()
        with anyio.fail_after(20):
            for _ in range(MORE_THAN_THE_SPARES):
                assert await run_once(sandbox_with("")) == 2
        result = await bystander.run("f()")
        assert (result.value, result.lost) == (7, [])
    await until(lambda: not alive(server))


async def test_a_server_that_hangs_is_replaced_for_all_who_wait(sandbox_with, monkeypatch):
    monkeypatch.setattr(fork_server, "_SECONDS_TO_ANSWER", 0.2)
    hangs_once = """
        def hang():
            if FLAG.exists() and not os.environ.get("HEALTHY"): time.sleep(600)
        os.register_at_fork(before=hang)
        if FLAG.exists(): os.environ["HEALTHY"] = "1"
    """
    await run_once(sandbox_with(hangs_once, isolation="process"))
    sandbox_with.flag.touch()
    boxes = [sandbox_with(hangs_once, isolation="process") for _ in range(20)]
    with anyio.fail_after(20):
        assert await anyio.gather(*map(run_once, boxes)) == (2,) * 20


async def test_a_slow_load_is_not_silence_and_is_not_the_snippets_time(sandbox_with, monkeypatch):
    monkeypatch.setattr(fork_server, "_SECONDS_TO_ANSWER", 0.1)
    source = "with FLAG.open('a') as file: file.write('loaded;')\ntime.sleep(1.2)"
    assert await run_once(sandbox_with(source, limits=Limits(timeout=1))) == 2
    assert sandbox_with.flag.read_text() == "loaded;"


async def test_a_load_that_never_ends_is_given_up_and_a_later_run_works(sandbox_with, monkeypatch):
    sandbox_with.flag.touch()
    box = sandbox_with("if FLAG.exists(): time.sleep(600)")
    with monkeypatch.context() as impatient:
        impatient.setattr(fork_server, "_SECONDS_TO_LOAD", 0.1)
        impatient.setattr(fork_servers, "_SECONDS_TO_START", 0.4)
        with pytest.raises(SandboxUnavailable, match=r"no process in 0\.4 s"):
            await box.run("1")
    sandbox_with.flag.unlink()
    assert await run_once(box) == 2


@pytest.mark.parametrize("shortage", ["MemoryError", "OSError(23, 'no files')"])
async def test_a_shortage_while_the_server_loads_passes(sandbox_with, shortage):
    sandbox_with.flag.touch()
    box = sandbox_with(f"if FLAG.exists(): raise {shortage}")
    with pytest.raises(SandboxUnavailable):
        await box.run("1")
    sandbox_with.flag.unlink()
    assert await run_once(box) == 2


@pytest.mark.parametrize("fault", ["raise ValueError('broken')", "os._exit(1)"])
async def test_a_server_that_can_never_load_is_not_called_a_shortage(sandbox_with, fault):
    with pytest.raises(SandboxError) as raised:
        await run_once(sandbox_with(fault))
    assert not isinstance(raised.value, SandboxUnavailable)


async def test_a_guest_never_holds_its_servers_socket_however_busy_the_host_is(sandbox_with):
    await no_guests()
    with ExitStack() as files:
        for _ in range(100):
            files.enter_context(Path(os.devnull).open())
        box = sandbox_with("")
    async with box:
        await box.run("1")
        assert [guest.num_fds() for guest in guests()] == [4]  # its socket and the standard streams


def output_of(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)


@pytest.mark.parametrize("first_use", [False, True], ids=["a later use", "the first use"])
def test_with_no_descriptors_left_a_run_is_refused_and_a_later_one_works(first_use):
    program = f"""
import contextlib, gc, os, resource, sandbox
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
box, files = sandbox.Sandbox(limits=sandbox.Limits(memory=2**27)), []
if not {first_use}: sandbox.Sandbox().run_sync("1")
with contextlib.suppress(OSError):
    while True: files.append(os.open(os.devnull, os.O_RDONLY))
while True:
    try:
        print(box.run_sync("1 + 1").value)
        break
    except sandbox.SandboxUnavailable as error:
        print("Too many open files" in str(error))
        os.close(files.pop())
    gc.collect()  # an event loop that asyncio could only half make holds a descriptor until then
"""
    *refusals, value = output_of(program).split()
    assert (set(refusals), value) == ({"True"}, "2")


def test_a_soft_limit_that_the_host_has_used_up_is_raised():
    program = """
import contextlib, os, resource, sandbox
sandbox.Sandbox("lua").run_sync("1")
resource.setrlimit(resource.RLIMIT_NOFILE, (24, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with contextlib.suppress(OSError):
    while True: os.open(os.devnull, os.O_RDONLY)
print(sandbox.Sandbox("python").run_sync("1 + 1").value)
"""
    assert output_of(program) == "2\n"


async def test_a_server_that_dies_as_it_loads_is_quoted(sandbox_with):
    with pytest.raises(SandboxError, match=r"keeps dying(?s:.*)libfoo\.so is missing"):
        await run_once(sandbox_with("os.write(2, b'libfoo.so is missing'); os._exit(1)"))


async def test_the_server_starts_with_the_library_path_and_a_snippet_does_not_see_it(
    sandbox_with, monkeypatch
):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/nowhere/lib")
    monkeypatch.setenv("API_KEY", "secret")
    source = "FLAG.write_bytes(pathlib.Path('/proc/self/environ').read_bytes())"
    async with sandbox_with(source) as box:
        assert "/nowhere" not in str((await box.run("import os; dict(os.environ)")).value)
    at_start = sandbox_with.flag.read_text()
    assert "LD_LIBRARY_PATH=/nowhere/lib" in at_start and "secret" not in at_start


async def test_libseccomp_is_found_where_ctypes_cannot_look_for_it(sandbox_with):
    as_on_musl = "import ctypes.util; ctypes.util.find_library = lambda name: None"
    assert await run_once(sandbox_with(as_on_musl)) == 2


def test_a_programs_first_server_starts_before_the_host_imports_what_is_slow():
    program = """
import sys
def note(event, arguments):
    if event == "subprocess.Popen": print([*sys.modules.keys() & {"anyio", "asyncio", "msgspec"}])
sys.addaudithook(note)
from sandbox import Sandbox
print(Sandbox("python").run_sync("1 + 1").value)
"""
    assert output_of(program) == "[]\n2\n"


async def test_preloading_loads_the_imports_once_and_starts_no_guest(sandbox_with):
    await no_guests()
    sandbox_with.write("with FLAG.open('a') as file: file.write('loaded;')")
    preload("python", allow_imports=[sandbox_with.module])
    await until(sandbox_with.flag.exists)
    assert not guests()
    assert await run_once(Sandbox("python", allow_imports=[sandbox_with.module])) == 2
    assert sandbox_with.flag.read_text() == "loaded;"


async def test_a_failure_to_preload_is_not_reported_once_its_cause_is_gone(sandbox_with):
    sandbox_with.write("if not FLAG.exists(): FLAG.touch(); raise ImportError('not installed')")
    preload("python", allow_imports=[sandbox_with.module])
    await until(sandbox_with.flag.exists)
    assert await run_once(Sandbox("python", allow_imports=[sandbox_with.module])) == 2
