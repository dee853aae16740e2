"""The system calls that a guest may make. Every other one fails with EPERM."""

import ctypes
import errno
import importlib
import mmap
import os
import signal
import struct
import sys
from types import SimpleNamespace
from typing import Any

from sandbox._guest.channel import SOCKET_FD
from sandbox._guest.confinement import libc, old_landlock
from sandbox._wire.folders import landlock_version
from sandbox._wire.shared_memory import anonymous_file

PR_SET_NAME = 15
_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2
_SET_MODE_FILTER, _EVERY_THREAD, _NEW_LISTENER = 1, 1, 8
_INSTRUCTION_SIZE = 8

_ALWAYS = (
    *("read", "write", "exit", "exit_group", "restart_syscall"),
    *("brk", "mprotect", "mremap", "munmap"),
    *("clock_getres", "clock_gettime", "gettimeofday", "time", "clock_nanosleep", "nanosleep"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "sigaltstack"),
    *("getpid", "gettid", "getrandom", "sched_yield"),
)
_MADV_DONTNEED, _MADV_FREE = 4, 8
_FUTEX_COMMAND = 0x7F
_FUTEX_WAIT_AND_WAKE = (0, 1, 9, 10)

_FOR_FILES = (
    *("fstat", "newfstatat", "stat", "lstat", "statx", "access", "faccessat", "faccessat2"),
    *("readlink", "readlinkat", "getdents64", "lseek", "pread64", "readv", "preadv"),
    *("pwrite64", "writev", "ftruncate"),
    *("getcwd", "chdir", "fchdir", "dup", "rename", "renameat", "unlink", "unlinkat", "rmdir"),
)
# Only one process uses the folder, and it does not outlast the machine. So locks and flushes have
# nothing to do, and would only let a guest use the kernel's memory and the disk's time.
_NEEDLESS = ("flock", "fsync", "fdatasync", "msync", "fadvise64")
# Libraries do without these, if they are told that the kernel or the file system lacks them.
_MISSING = ("clone3", "sched_getaffinity", "renameat2", "sendfile", "copy_file_range")
_UNSUPPORTED = ("fallocate", "listxattr", "llistxattr", "flistxattr")
_F_DUPFD_TO_GETLK, _F_SETLK_AND_WAIT, _F_DUPFD_CLOEXEC = range(6), (6, 7), 1030
_FIONBIO, _FIONCLEX, _FIOCLEX = 0x5421, 0x5450, 0x5451
_MAP_TYPE, _MAP_GROWSDOWN, _MAP_HUGETLB = 0xF, 0x100, 0x40000

_FOR_PACKAGES = (
    *("set_robust_list", "rseq", "uname", "sysinfo", "getrusage", "times", "getcpu"),
    *("getuid", "geteuid", "getgid", "getegid", "pipe2", "eventfd2", "poll", "ppoll"),
    *("epoll_create1", "epoll_ctl", "epoll_wait", "epoll_pwait"),
)
# A thread shares its memory, folder, descriptors and signals. The other flags that `pthread_create`
# passes only concern the thread's own storage and id.
_THREAD = 0x100 | 0x200 | 0x400 | 0x800 | 0x10000
_HARMLESS_CLONE_FLAGS = 0x40000 | 0x80000 | 0x100000 | 0x200000 | 0x400000
_ALL_BITS = 2**64 - 1

SUPERVISED = (
    *("write", "pwrite64", "writev", "ftruncate", "truncate", "mmap"),
    *("open", "openat", "mkdir", "mkdirat", "rename", "renameat", "unlink", "unlinkat", "clone"),
)
"""The calls of which some or all forms wait for the supervisor, in a guest that has a folder."""
FLAGS_ARGUMENT = {"open": 1, "openat": 2}


class Filter:
    """A seccomp filter. The fork server compiles it once, so a guest only has to install it."""

    def __init__(self, rules: Any) -> None:
        with anonymous_file() as file:
            rules.export_bpf(file)
            file.seek(0)
            program = file.read()
        self._program = ctypes.create_string_buffer(program, len(program))
        self._header = struct.pack(
            "HP", len(program) // _INSTRUCTION_SIZE, ctypes.addressof(self._program)
        )

    def install(self) -> None:
        libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, self._header)

    def install_in_every_thread(self) -> None:
        call = number_of("seccomp"), _SET_MODE_FILTER, _EVERY_THREAD
        if thread := libc.call("syscall", *call, self._header):
            raise OSError(f"seccomp cannot confine the thread {thread}")

    def install_with_listener(self) -> int:
        """Install the filter, and return the descriptor on which its supervised calls arrive."""
        return libc.call(
            "syscall", number_of("seccomp"), _SET_MODE_FILTER, _NEW_LISTENER, self._header
        )


def load_library() -> None:
    """Import pyseccomp, and leave it to the loader to find its libraries.

    It would ask `ctypes.util`, which loads slowly, starts `ldconfig`, and finds nothing on musl.
    """
    util: Any = SimpleNamespace(find_library={"seccomp": "libseccomp.so.2"}.get)  # `None` is libc
    real = sys.modules.get("ctypes.util")
    sys.modules["ctypes.util"] = vars(ctypes)["util"] = util
    try:
        importlib.import_module("pyseccomp")
    finally:
        del sys.modules["ctypes.util"], vars(ctypes)["util"]
        if real:
            sys.modules["ctypes.util"] = vars(ctypes)["util"] = real


def number_of(call: str) -> int:
    from pyseccomp import Arch, resolve_syscall

    return int(resolve_syscall(Arch.NATIVE, call))


def supervision(*, refuse: bool = False) -> Filter:
    """Build the filter that holds calls for the supervisor, or else refuses those calls.

    It is installed beside the allow-list, whose refusals come first.
    """
    from pyseccomp import ALLOW, ERRNO, MASKED_EQ, NE, NOTIFY, Arg, SyscallFilter

    action = ERRNO(errno.EROFS) if refuse else NOTIFY
    conditions = {
        "write": Arg(0, NE, SOCKET_FD),
        "mmap": Arg(3, MASKED_EQ, mmap.MAP_SHARED, mmap.MAP_SHARED),
        **{name: Arg(n, MASKED_EQ, os.O_CREAT, os.O_CREAT) for name, n in FLAGS_ARGUMENT.items()},
    }
    rules = SyscallFilter(ALLOW)
    for name in SUPERVISED:
        rules.add_rule(action, name, *([conditions[name]] if name in conditions else []))
    for name, flags in FLAGS_ARGUMENT.items():
        rules.add_rule(action, name, Arg(flags, MASKED_EQ, os.O_CREAT | os.O_TRUNC, os.O_TRUNC))
    return Filter(rules)


def allow_list(*, folder: bool, threads: bool) -> Filter:
    from pyseccomp import ALLOW, EQ, ERRNO, LE, LT, MASKED_EQ, Arg, SyscallFilter

    rules = SyscallFilter(ERRNO(errno.EPERM))
    for name in _ALWAYS:
        rules.add_rule(ALLOW, name)
    # A guest must not close its socket, because the host takes an open socket as proof that the
    # guest's process id has not been reused.
    rules.add_rule(ALLOW, "close", Arg(0, LT, SOCKET_FD))
    rules.add_rule(ALLOW, "madvise", Arg(2, LE, _MADV_DONTNEED))
    rules.add_rule(ALLOW, "prctl", Arg(0, EQ, PR_SET_NAME))
    # This timer counts the guest's own CPU time. It interrupts an object that is slow to save.
    rules.add_rule(ALLOW, "setitimer", Arg(0, EQ, signal.ITIMER_PROF))
    for command in _FUTEX_WAIT_AND_WAKE:
        rules.add_rule(ALLOW, "futex", Arg(1, MASKED_EQ, _FUTEX_COMMAND, command))
    if folder:
        _allow_opening(rules)
        _allow_using_files(rules)
        _allow_mapping(rules)
    else:
        rules.add_rule(ALLOW, "mmap")
    if threads:
        _allow_threads(rules)
    return Filter(rules)


def _allow_opening(rules: Any) -> None:
    """Allow the ways to open and create a file for which every version of Landlock checks the path.

    What is created must be readable by its owner, or the host could not count or collect it.
    """
    from pyseccomp import ALLOW, MASKED_EQ, Arg

    nameless = os.O_TMPFILE & ~os.O_DIRECTORY
    checked = os.O_ACCMODE | os.O_CREAT | os.O_PATH | nameless
    for name, flags in FLAGS_ARGUMENT.items():
        readable = Arg(flags + 1, MASKED_EQ, 0o7400, 0o400)
        for access in (os.O_RDONLY, os.O_WRONLY, os.O_RDWR):
            mask = checked | (os.O_TRUNC if access == os.O_RDONLY else 0)
            rules.add_rule(ALLOW, name, Arg(flags, MASKED_EQ, mask, access))
            rules.add_rule(ALLOW, name, Arg(flags, MASKED_EQ, mask, access | os.O_CREAT), readable)
    for name, mode in (("mkdir", 1), ("mkdirat", 2)):
        rules.add_rule(ALLOW, name, Arg(mode, MASKED_EQ, 0o700, 0o700))
    rules.add_rule(ALLOW, "umask", Arg(0, MASKED_EQ, 0o700, 0))


def _allow_using_files(rules: Any) -> None:
    from pyseccomp import ALLOW, EQ, ERRNO, LT, Arg

    for action, names in (
        (ALLOW, _FOR_FILES),
        (ERRNO(0), _NEEDLESS),
        (ERRNO(errno.ENOSYS), _MISSING),
        (ERRNO(errno.ENOTSUP), _UNSUPPORTED),
    ):
        for name in names:
            rules.add_rule(action, name)
    if landlock_version() >= old_landlock.CHECKS_TRUNCATION:
        rules.add_rule(ALLOW, "truncate")
    for name in ("dup2", "dup3"):  # these close the descriptor that they replace
        rules.add_rule(ALLOW, name, Arg(1, LT, SOCKET_FD))
    for command in (*_F_DUPFD_TO_GETLK, _F_DUPFD_CLOEXEC):
        rules.add_rule(ALLOW, "fcntl", Arg(1, EQ, command))
    for command in _F_SETLK_AND_WAIT:
        rules.add_rule(ERRNO(0), "fcntl", Arg(1, EQ, command))
    for request in (_FIONBIO, _FIONCLEX, _FIOCLEX):
        rules.add_rule(ALLOW, "ioctl", Arg(1, EQ, request))


def _allow_mapping(rules: Any) -> None:
    """Allow private memory and files. The limit on data would not count shared memory or stacks."""
    from pyseccomp import ALLOW, MASKED_EQ, Arg

    kind = _MAP_TYPE | _MAP_GROWSDOWN | _MAP_HUGETLB
    rules.add_rule(ALLOW, "mmap", Arg(3, MASKED_EQ, kind, mmap.MAP_PRIVATE))
    rules.add_rule(ALLOW, "mmap", Arg(3, MASKED_EQ, kind | mmap.MAP_ANONYMOUS, mmap.MAP_SHARED))


def _allow_threads(rules: Any) -> None:
    from pyseccomp import ALLOW, EQ, MASKED_EQ, Arg

    for name in _FOR_PACKAGES:
        rules.add_rule(ALLOW, name)
    rules.add_rule(ALLOW, "madvise", Arg(2, EQ, _MADV_FREE))
    rules.add_rule(ALLOW, "prlimit64", Arg(0, EQ, 0), Arg(2, EQ, 0))  # only to read its own
    rules.add_rule(ALLOW, "clone", Arg(0, MASKED_EQ, _ALL_BITS ^ _HARMLESS_CLONE_FLAGS, _THREAD))
