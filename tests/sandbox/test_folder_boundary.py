"""The kernel holds a sandbox that has a folder and threads, with the language layer off."""

import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from orchestrator._cli.doctor import examine_folder, made_targets
from sandbox import Limits, Sandbox
from tests.processes import SPIN, alive, guests, no_guests, until

MB = 2**20
MODULES = ["ctypes", "fcntl", "mmap", "msgspec", "os", "threading", "time"]
SETUP = f"""
import {", ".join(MODULES)}
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_long
def c(name, *args):
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    if (result := getattr(libc, name)(*words)) == -1:
        raise OSError(ctypes.get_errno(), name)
    return result
def new(name): return os.open(str(name), os.O_RDWR | os.O_CREAT)
def in_threads(work, count):
    threads = [threading.Thread(target=work, args=[n]) for n in range(count)]
    for thread in threads: thread.start()
    return threads
MB = {MB}
"""


@asynccontextmanager
async def unguarded(isolation="kernel", functions=None, **limits):
    options = {"isolation": isolation, "functions": functions, "files": {"given": b"1"}}
    limits = Limits(**{"disk": 4 * MB} | limits)
    async with Sandbox("python", allow_imports=MODULES, limits=limits, **options) as box:
        assert (await box.run(SETUP)).error is None
        yield box


async def test_nothing_leads_out_of_the_folder_or_closes_the_socket(tmp_path):
    (canary := tmp_path / "canary").write_text("unread")
    async with unguarded() as box, unguarded() as other:
        theirs = (await other.run("os.path.abspath('given')")).value
        stack = "stack = c('mmap', 0, MB, 3, 0x22, -1, 0) + MB"
        await box.run(stack, inputs={"canary": canary, "theirs": theirs})
        for attempt in [
            "open(theirs)",
            "os.listdir('..')",
            "os.mkdir('../more')",
            "os.rename('../tmp', '../gone')",
            "os.rename('given', canary)",
            "os.rename(canary, 'taken')",
            "os.link(canary, 'link')",
            "os.symlink(canary, 'link')",
            "os.mkfifo('pipe')",
            "os.utime(canary)",
            "os.open(canary, os.O_PATH)",
            "os.open('.', os.O_TMPFILE | os.O_RDWR)",
            "os.open('setuid', os.O_CREAT, 0o4755)",
            "os.open('unreadable', os.O_CREAT, 0)",
            "os.mkdir('unreadable', 0)",
            "c('chmod', b'given', 0)",
            "os.open(msgspec.__file__, os.O_WRONLY)",
            "os.open('/proc/self/mem', os.O_RDWR)",
            "os.memfd_create('m') if hasattr(os, 'memfd_create') else c('memfd_create', b'm', 0)",
            "mmap.mmap(-1, MB)",
            "c('mmap', 0, MB, 3, 0x122, -1, 0)",  # a stack, which the limit on data leaves out
            "c('unshare', 0x400)",  # descriptors of its own, among which to hide
            "c('clone', ctypes.cast(libc._exit, ctypes.c_void_p), stack, 0x100, 0)",
            "os.close(63)",
            "os.dup2(0, 63)",
            "os.dup2(0, 63, inheritable=False)",
            "c('shutdown', 63, 2)",
            "fcntl.fcntl(63, fcntl.F_SETOWN, os.getpid())",
            "os.kill(os.getpid(), 0)",
            "os.setpgid(0, 0)",
        ]:
            assert "PermissionError" in str((await box.run(attempt)).error), attempt
    assert (list(tmp_path.iterdir()), canary.read_text()) == ([canary], "unread")


FILLERS = {
    "write": "os.write(new(n), bytes(MB))",
    "pwrite": "os.pwrite(new(n), bytes(MB), 0)",
    "writev": "os.writev(new(n), [bytes(MB // 2)] * 2)",
    "ftruncate": "os.ftruncate(new(n), MB)",
    "temporary files": "os.write(new(f'../tmp/{n}'), bytes(MB))",
    "removed and open": "f = new(n); os.unlink(str(n)); os.write(f, bytes(MB))",
    "removed and mapped": "f = new(n); os.write(f, bytes(MB)); c('mmap', 0, 1, 1, 2, f, 0); "
    "os.close(f); os.unlink(str(n))",
    "in place of standard output": "os.dup2(new(n), 1); c('write', 1, bytes(MB), MB)",
}


@pytest.mark.parametrize("fill", FILLERS.values(), ids=FILLERS)
async def test_the_disk_limit_bounds_the_total(fill):
    async with unguarded() as box:
        assert "[Errno 28]" in str((await box.run(f"for n in range(9): {fill}")).error)
        assert (await box.run("n")).value == 3


async def test_threads_that_write_at_once_share_the_disk_limit():
    code = """
def fill(n):
    file = new(n)
    try:
        while True: os.write(file, bytes(100_000))
    except OSError: pass
for thread in in_threads(fill, 16): thread.join()
sum(map(os.path.getsize, os.listdir()))
"""
    async with unguarded() as box:
        assert 4 * MB - 100_000 < (await box.run(code)).value <= 4 * MB


async def test_overwriting_and_replacing_files_takes_no_more_room():
    code = """
file = new('a')
for _ in range(5): os.pwrite(file, bytes(3 * MB), 0)
os.close(file)
for _ in range(5): os.remove('a'); open('a', 'wb').write(bytes(3 * MB))
"""
    async with unguarded() as box:
        assert (await box.run(code)).error is None


@pytest.mark.parametrize("make", ["os.close(new(n))", "os.mkdir(str(n))"])
async def test_the_disk_limit_bounds_the_number_of_files(make):
    async with unguarded(disk=100 * 4096) as box:
        assert "[Errno 28]" in str((await box.run(f"for n in range(200): {make}")).error)
        assert (await box.run("len(os.listdir())")).value == 100
        assert (await box.run("open('given', 'w').write('2')")).files == {"given": b"2"}


async def test_sparse_files_are_collected_only_up_to_the_limit_and_cannot_be_filled():
    async with unguarded() as box:
        result = await box.run("for n in range(9): os.pwrite(new(n), b'x', 3 * MB)")
        assert len(result.files) == 1 and "past the disk limit" in result.error.message
        result = await box.run("mapped = mmap.mmap(new(0), 0); time.sleep(30)")
        assert result.error.kind == "crashed"


async def test_single_bytes_that_each_take_a_block_count_as_blocks():
    code = """
try:
    for file in map(new, range(9)):
        for offset in range(0, 3 * MB, 4096): os.pwrite(file, b'x', offset)
except OSError: pass
"""
    async with unguarded() as box:
        await box.run(code)
        taken = await box.run("sum(os.stat(name).st_blocks * 512 for name in os.listdir())")
        assert 3 * MB < taken.value < 4.1 * MB


async def test_folders_nested_past_any_path_are_reported_and_removed():
    async with unguarded() as box:
        top = (await box.run("os.getcwd()")).value
        result = await box.run("for _ in range(1020): os.mkdir('deeper'); os.chdir('deeper')")
        assert "64 folders deep" in result.error.message
    root, name = Path(top).parents[1], Path(top).parent.name
    assert not list(root.glob(f"*{name}"))


async def test_the_host_collects_no_link_or_pipe_even_while_they_are_swapped_in(tmp_path):
    """Only a guest that the kernel does not confine can make them."""
    (tmp_path / "file").write_text("secret")
    code = """
os.link(outside + '/file', 'hard')
def swap(_):
    while True:
        for make in (os.mkfifo, lambda name: os.symlink(outside + '/file', name)):
            make('../next'); os.rename('../next', 'file')
            open('../next', 'w').write('honest'); os.rename('../next', 'file')
        os.mkdir('folder'); open('folder/file', 'w').write('honest')
        os.remove('folder/file'); os.rmdir('folder')
        os.symlink(outside, 'folder'); os.remove('folder')
in_threads(swap, 1)
"""
    seen = set()
    async with unguarded("process") as box:
        await box.run(code, inputs={"outside": tmp_path})
        for _ in range(100):
            seen.update((await box.run("1")).files.values())
    assert b"honest" in seen and seen <= {b"honest", b""}
    assert (tmp_path / "file").read_text() == "secret"


async def test_memory_that_is_made_read_only_still_counts():
    code = """
for _ in range(20):
    address = c('mmap', 0, 16 * MB, 3, 0x22, -1, 0)
    ctypes.memset(address, 1, 16 * MB)
    c('mprotect', address, 16 * MB, 1)
time.sleep(30)
"""
    async with unguarded(memory=32 * MB) as box:
        assert (await box.run(code)).error.kind == "crashed"


async def test_threads_are_bounded_and_those_that_end_make_room():
    async with unguarded() as box:
        assert not (await box.run("for _ in range(99): in_threads(id, 1)[0].join()")).error
        result = await box.run("in_threads(lambda _: time.sleep(99), 99)")
        assert "can't start new thread" in result.error.message
        assert 30 <= (await box.run("threading.active_count()")).value <= 32


async def test_threads_can_call_the_host_and_print_even_after_their_run():
    code = """
got = {}
def ask(n): got[n] = [echo(str(n) * 50_000)[0] for _ in range(5)]
for thread in in_threads(ask, 4): thread.join()
def chatter(_):
    while True: print('.'); time.sleep(0.001)
in_threads(chatter, 1)
got
"""
    async with unguarded(functions={"echo": lambda text: text}) as box:
        assert (await box.run(code)).value == {n: [str(n)] * 5 for n in range(4)}
        for _ in range(20):
            result = await box.run("ask.__name__")
            assert (result.value, result.lost) == ("ask", [])


def supervisor_of(guest):
    siblings = guest.parent().children()
    [supervisor] = [p for p in siblings if p != guest and os.getpgid(p.pid) == guest.pid]
    return supervisor


async def test_threads_that_keep_the_supervisor_busy_are_paused_resumed_and_killed():
    await no_guests()
    code = """
def churn(n):
    file = new(n)
    while True: os.pwrite(file, bytes(MB), 0)
in_threads(churn, 3)
"""
    async with unguarded(timeout=3) as box:
        await box.run(code)
        [guest] = guests()
        both = guest, supervisor_of(guest)
        await until(lambda: {each.status() for each in both} == {psutil.STATUS_STOPPED})
        assert (await box.run("os.write(new('a'), b'x')")).files["a"] == b"x"
        assert (await box.run(SPIN["python"])).error.kind == "timeout"
        await until(lambda: not any(map(alive, both)))


async def test_a_guest_whose_supervisor_is_killed_can_write_nothing():
    await no_guests()
    async with unguarded() as box:
        supervisor = supervisor_of(*guests())
        supervisor.kill()
        await until(lambda: not supervisor.is_running())
        result = await box.run("os.write(os.open('given', os.O_WRONLY), b'2')")
        assert result.error and not result.files


def test_doctor_notices_when_the_folders_guards_are_off():
    with made_targets() as targets:
        findings = [finding.sound for finding in examine_folder("process", targets)]
    assert findings == [True, *[False] * 8]


def output_on_a_machine_with(rule, program):
    header = f"""
import errno, sandbox
from pyseccomp import *
rules = SyscallFilter(ALLOW)
rules.add_rule({rule})
rules.load()
"""
    return subprocess.check_output([sys.executable, "-c", header + program], text=True)


def test_without_landlock_files_are_refused_and_packages_still_load():
    program = """
print(sandbox.Sandbox("python", allow_imports=["msgspec"]).run_sync("import msgspec; 1").value)
print(sandbox.Sandbox(files={"a": b"2"}, isolation="process").run_sync("io.open('a'):read()").value)
try: sandbox.Sandbox(files={})
except sandbox.SandboxError as error: print(error)
"""
    output = output_on_a_machine_with("ERRNO(errno.ENOSYS), 'landlock_create_ruleset'", program)
    assert output.startswith("1\n2\n") and "has no Landlock" in output


def test_where_a_container_has_the_only_listener_the_folder_is_read_only():
    program = """
box = sandbox.Sandbox("python", allow_imports=["msgspec"], files={"a": b"1"})
print(box.run_sync("import msgspec.inspect; open('a').read()").value)
print(box.run_sync("open('b', 'w')").error)
"""
    output = output_on_a_machine_with("NOTIFY, 'acct'", program)
    assert output.startswith("1\n") and "Read-only file system" in output
