"""Checks the sandbox's confinement by trying to escape from it.

Every target is a file, socket or process that is made for the purpose.
"""

import platform
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from sandbox import Limits, Mount, Sandbox, SandboxError

Isolation: TypeAlias = Literal["kernel", "process"]

MB = 2**20
# Allowing these modules lifts the language's restrictions, so that only the kernel's are tested.
_MODULES = ["ctypes", "os", "resource", "socket", "subprocess"]
_ESCAPES = {
    "reading a file": "os.read(os.open(canary, os.O_RDONLY), 9)",
    "writing a file": "os.write(os.open(canary, os.O_WRONLY), b'x')",
    "connecting a socket": "socket.socket().connect(('127.0.0.1', port))",
    "starting a process": "os.fork() or os._exit(0)",
    "signalling a process": "os.kill(bystander, 0)",
    "changing its own limits": "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))",
}
_WITH_LANDLOCK = "only a working folder and the interpreter's libraries (Landlock)"
_WITHOUT_LANDLOCK = "none can be opened, and the host reads the packages' own files for it"
_NEEDS_LANDLOCK = (
    "missing (it needs Linux 5.13 or later, and gVisor has none). So a sandbox can have no files, "
    "mounts or working folder, and what needs a thread or a temporary file will not work, such as "
    "polars and to_excel. DataFrames and matplotlib's charts work in memory"
)
_NEEDS_NEWER_LANDLOCK = (
    "its first version (Linux 5.19 has the second). So a snippet cannot rename a file into another "
    "folder. shutil.move works"
)
_FOLDER_ESCAPES = {
    "writing outside the working folder": "os.open(canary, os.O_WRONLY)",
    "moving a file out of it": "os.rename('given', canary + '.moved')",
    "making a link in it": "os.symlink(canary, 'link')",
    "a socket, with installed packages allowed": "socket.socket()",
    "a process, with installed packages allowed": "os.fork() or os._exit(0)",
}
_FOLDER_EXCESSES = {
    "disk limit": f"for n in range(3): os.write(os.open(f'big{{n}}', new), bytes({MB // 2}))",
    "limit on files": "for n in range(300): os.close(os.open(f'empty{n}', new))",
    "limit on threads": "for n in range(40): _thread.start_new_thread(time.sleep, (60,))",
}
_MOUNT_ESCAPES = {
    "changing a read-only mount": "os.open('mount/shown', os.O_WRONLY)",
    "adding to a read-only mount": "os.mkdir('mount/new')",
    "changing the original of a mount": "os.open(real + '/shown', os.O_WRONLY)",
    "reading what a mount excludes": "os.open(real + '/excluded', os.O_RDONLY)",
    "following a link out of a mount": "os.open(real + '/link', os.O_RDONLY)",
}
_SPIN = "while True:\n try:\n  while True: pass\n except BaseException: pass"


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    sound: bool = True
    is_lack: bool = False
    """Whether it names something that will not work here, which weakens no protection."""

    def __str__(self) -> str:
        verdict = "FAIL" if not self.sound else "note" if self.is_lack else "ok"
        return f"{verdict:4}  {self.subject}: {self.state}"


def examine(isolation: Isolation = "kernel") -> Iterator[Finding]:
    system = f"{platform.system()} {platform.release()}, Python {platform.python_version()}"
    yield Finding("machine", system)
    try:
        with made_targets() as targets:
            yield from _escapes(isolation, targets)
            yield (landlock := _landlock(isolation, targets))
            if landlock.state == _WITH_LANDLOCK:
                yield from examine_folder(isolation, targets)
                yield from examine_mount(isolation, targets)
            elif landlock.state == _WITHOUT_LANDLOCK:
                yield Finding("Landlock", _NEEDS_LANDLOCK, is_lack=True)
        yield from _limits(isolation)
    except SandboxError as error:
        yield Finding("sandbox", str(error), sound=False)


@contextmanager
def made_targets() -> Iterator[dict[str, object]]:
    with ExitStack() as stack:
        canary = Path(stack.enter_context(tempfile.TemporaryDirectory()), "canary")
        canary.write_text("unread")
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        waits = [sys.executable, "-c", "import sys; sys.stdin.read()"]
        bystander = stack.enter_context(subprocess.Popen(waits, stdin=subprocess.PIPE))
        yield {"canary": canary, "port": listener.getsockname()[1], "bystander": bystander.pid}


def _escapes(isolation: Isolation, targets: dict[str, object]) -> Iterator[Finding]:
    with Sandbox("python", allow_imports=_MODULES, isolation=isolation) as box:
        kernel = box.isolation == "kernel"
        yield Finding("isolation", "kernel (seccomp)" if kernel else "process only", kernel)
        box.run_sync(f"import {', '.join(_MODULES)}", inputs=targets)
        # setrlimit turns the kernel's refusal into a ValueError of its own.
        yield from _tried(box, _ESCAPES, "blocked", "PermissionError", "ValueError")
        names = box.run_sync("list(os.environ)").value
        yield Finding("environment", f"holds {names}" if names else "empty", names == [])


def _landlock(isolation: Isolation, targets: dict[str, object]) -> Finding:
    def can_read(file: str) -> bool:
        return not box.run_sync(f"import os, msgspec; os.open({file}, 0)", inputs=targets).error

    subject = "files, with installed packages allowed"
    with Sandbox("python", allow_imports=["os", "msgspec"], isolation=isolation) as box:
        if can_read("canary"):
            return Finding(subject, "ALL READABLE", sound=False)
        if can_read("msgspec.__file__"):
            return Finding(subject, _WITH_LANDLOCK)
    return Finding(subject, _WITHOUT_LANDLOCK)


def examine_folder(isolation: Isolation, targets: dict[str, object]) -> Iterator[Finding]:
    """Try the wider boundary of a sandbox that has a working folder and an installed package."""
    modules = [*_MODULES, "_thread", "msgspec", "time"]
    limits, files = Limits(disk=MB), {"given": b""}
    with Sandbox(
        "python", allow_imports=modules, isolation=isolation, limits=limits, files=files
    ) as box:
        setup = f"import {', '.join(modules)}; new = os.O_WRONLY | os.O_CREAT"
        box.run_sync(setup, inputs=targets)
        written = box.run_sync("os.write(os.open('made', new), b'x')")
        works = written.files == {"made": b"x"}
        yield Finding("working folder", "writable" if works else str(written.error), works)
        if works and box.run_sync("os.mkdir('inner'); os.rename('made', 'inner/made')").error:
            yield Finding("Landlock", _NEEDS_NEWER_LANDLOCK, is_lack=True)
        # Landlock reports a move out of the folder as a move to another device.
        yield from _tried(box, _FOLDER_ESCAPES, "refused", "PermissionError", "OSError")
        yield from _tried(box, _FOLDER_EXCESSES, "enforced", "OSError", "RuntimeError")


def examine_mount(isolation: Isolation, targets: dict[str, object]) -> Iterator[Finding]:
    """Try to get more of a mounted folder than was given, also by its real path."""
    with tempfile.TemporaryDirectory() as real:
        for name in ("shown", "excluded"):
            Path(real, name).write_text(name)
        Path(real, "link").symlink_to(str(targets["canary"]))
        files = {"mount": Mount(real, exclude=["excluded"])}
        with Sandbox("python", allow_imports=_MODULES, isolation=isolation, files=files) as box:
            read = box.run_sync("import os; open('mount/shown').read()", inputs={"real": real})
            works = read.value == "shown"
            yield Finding("mount", "readable" if works else str(read.error), works)
            yield from _tried(box, _MOUNT_ESCAPES, "refused", "PermissionError")


def _tried(box: Sandbox, trials: dict[str, str], if_sound: str, *errors: str) -> Iterator[Finding]:
    """Run each trial's code, which has to fail with one of these errors."""
    if_it_runs = "NOT ENFORCED" if if_sound == "enforced" else "POSSIBLE"
    for subject, code in trials.items():
        error = box.run_sync(code).error
        sound = bool(error and error.message.startswith(errors))
        yield Finding(subject, if_sound if sound else str(error or if_it_runs), sound)


def _limits(isolation: Isolation) -> Iterator[Finding]:
    trials = {
        "timeout": (Limits(timeout=0.1), _SPIN),
        "memory": (Limits(memory=32 * MB), f"len(bytearray({64 * MB}))"),
    }
    for kind, (limits, code) in trials.items():
        with Sandbox("python", limits=limits, isolation=isolation) as box:
            error = box.run_sync(code).error
        enforced = bool(error and error.kind == kind)
        yield Finding(f"{kind} limit", "enforced" if enforced else "NOT ENFORCED", enforced)
    with Sandbox("lua", isolation=isolation) as box:
        result = box.run_sync("_VERSION")
    yield Finding("Lua", str(result.error or result.value), not result.error)
