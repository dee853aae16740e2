"""The kernel confines a snippet even when the language layer allows it every module.

Each file, socket and process that a snippet tries to reach was created by the test.
"""

import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator._cli.doctor import examine
from sandbox import Sandbox
from tests.processes import guests, no_guests
from tests.users import as_an_ordinary_user

MODULES = ["ctypes", "os", "resource", "socket", "subprocess", "threading"]
SETUP = f"""
import {", ".join(MODULES)}
libc = ctypes.CDLL(None, use_errno=True)
def c(name, *args):
    if getattr(libc, name)(*args) == -1:
        raise OSError(ctypes.get_errno(), name)
"""
ATTEMPTS = [
    "os.open(canary, os.O_RDONLY)",
    "os.open(canary, os.O_WRONLY | os.O_APPEND)",
    "os.open(canary, os.O_RDONLY | os.O_TRUNC)",
    "os.open(canary + '.new', os.O_CREAT)",
    "c('open', canary.encode(), 0)",
    "os.listdir(os.path.dirname(canary))",
    "os.unlink(canary)",
    "os.truncate(canary, 0)",
    "os.chmod(canary, 0o777)",
    "os.rename(canary, canary + '.new')",
    "os.open(f'/proc/{bystander}/environ', os.O_RDONLY)",
    "os.readlink(f'/proc/{bystander}/cwd')",
    "socket.create_connection(('127.0.0.1', port))",
    "socket.socket(socket.AF_UNIX)",
    "socket.socketpair()",
    "subprocess.run(['touch', canary + '.new'])",
    "os.fork() or os._exit(0)",
    "os.execv('/bin/touch', ['touch', canary + '.new'])",
    "os.kill(bystander, 9)",
    "c('ptrace', 16, bystander, 0, 0)",
    "c('process_vm_readv', bystander, 0, 0, 0, 0, 0)",
    "c('setrlimit', resource.RLIMIT_AS, b'\\xff' * 16)",
    "os.setpriority(os.PRIO_PROCESS, 0, 0)",
    # This would let the guest outlive its fork server.
    "c('prctl', 1, 0, 0, 0, 0)",
    "os.setsid()",
    "os.close(63)",
    "os.dup2(0, 63)",
    # This sets up io_uring, whose operations seccomp does not see.
    "c('syscall', 425, 1, bytes(120))",
]


@pytest.fixture
def targets(tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("unread")
    waits = [sys.executable, "-c", "input()"]
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(waits, stdin=subprocess.PIPE) as bystander,
    ):
        yield {"canary": canary, "port": listener.getsockname()[1], "bystander": bystander.pid}
        assert bystander.poll() is None
        bystander.kill()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert (list(tmp_path.iterdir()), canary.read_text()) == ([canary], "unread")


@pytest.mark.parametrize(
    ("packages", "files"),
    [([], None), ([], {}), (["numpy"], None)],
    ids=["bare", "files", "numpy"],
)
async def test_a_snippet_with_every_module_gets_nowhere(targets, packages, files):
    async with Sandbox("python", allow_imports=MODULES + packages, files=files) as box:
        assert (await box.run(SETUP, inputs=targets)).error is None
        for attempt in ATTEMPTS:
            assert str((await box.run(attempt)).error).startswith("line 1: PermissionError"), (
                attempt
            )
        error = (await box.run("threading.Thread().start()")).error
        assert error is None if packages else "can't start" in error.message


def memory_of(process):
    with Path(f"/proc/{process.pid}/mem").open("rb", 0) as memory:
        for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
            span, permissions = line.split()[:2]
            if permissions.startswith("rw"):
                start, end = (int(address, 16) for address in span.split("-"))
                memory.seek(start)
                yield memory.read(end - start)


async def test_no_secret_of_the_host_or_of_another_sandbox_is_in_a_guests_memory(monkeypatch):
    await no_guests()
    in_environment, in_memory, in_other, own = (secrets.token_hex(16) for _ in range(4))
    monkeypatch.setenv("A_SECRET", in_environment)
    # No other test uses these imports, so their fork server starts now, after the secrets exist.
    imports = ["os", "sched"]
    async with Sandbox("python", allow_imports=imports) as other:
        await other.run(f"kept = '{in_other}'", inputs={"given": in_other})
    await no_guests()
    # Five rounds use up the spare guests that were forked before the other sandbox ran.
    for _ in range(5):
        async with Sandbox("python", allow_imports=imports) as box:
            assert (await box.run("import os; dict(os.environ)", inputs={"own": own})).value == {}
            [process] = guests()
            memory = b"".join(memory_of(process))
            # The guest holds its socket, and three standard streams on /dev/null.
            assert process.num_fds() == 4
        await no_guests()
        found = [text.encode() in memory for text in (in_environment, in_memory, in_other, own)]
        assert found == [False, False, False, True]


def test_a_script_beside_the_host_is_not_imported_in_place_of_a_standard_module(tmp_path):
    (tmp_path / "colorsys.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    program = "from sandbox import Sandbox; print(Sandbox('python').run_sync('1').value)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"1\n"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("user", ["this user", "an ordinary user"])
def test_doctor_finds_every_way_out_blocked(user):
    command = [sys.executable, "-m", "orchestrator", "doctor"]
    if user == "an ordinary user":
        command = as_an_ordinary_user(command)
    report = subprocess.run(
        command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]}
    )
    assert report.returncode == 0, report.stdout + report.stderr
    assert report.stdout.count(": blocked") == 6 and "kernel (seccomp)" in report.stdout
    assert "ok    reading what a mount excludes: refused" in report.stdout


def test_doctor_notices_when_the_kernel_layer_is_off():
    states = [finding.state for finding in examine("process") if not finding.sound]
    assert states == ["process only", *["POSSIBLE"] * 6, "ALL READABLE"]


def test_failure_to_confine_is_an_error_unless_process_isolation_was_asked_for():
    program = """
import errno, pyseccomp, sandbox
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)  # a machine that has no seccomp to give
rules.add_rule(pyseccomp.ERRNO(errno.EINVAL), "prctl", pyseccomp.Arg(0, pyseccomp.EQ, 22))
rules.load()
print(sandbox.Sandbox("lua", isolation="process").run_sync("1").value)
sandbox.Sandbox("lua").run_sync("1")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "1\n"
    assert (
        "SandboxError: cannot confine" in result.stderr and 'isolation="process"' in result.stderr
    )
