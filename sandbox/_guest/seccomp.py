"""The system calls that a guest may make. Every other one fails with EPERM."""

import ctypes
import errno
import os
import struct

from sandbox._guest import libc
from sandbox._guest.channel import SOCKET_FD
from sandbox._wire.shared_memory import anonymous_file

PR_SET_NAME = 15
_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2
_INSTRUCTION_SIZE = 8

_ALWAYS = (
    *("read", "write", "exit", "exit_group", "restart_syscall"),
    *("brk", "mmap", "mprotect", "mremap", "munmap"),
    *("clock_getres", "clock_gettime", "gettimeofday", "time", "clock_nanosleep", "nanosleep"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "sigaltstack"),
    *("getpid", "gettid", "getrandom", "sched_yield"),
)
_TO_READ_FILES = ("fstat", "newfstatat", "stat", "getdents64", "lseek", "pread64")
_MADV_DONTNEED = 4
_FUTEX_COMMAND = 0x7F
_FUTEX_WAIT_AND_WAKE = (0, 1, 9, 10)


class Filter:
    """A seccomp filter. The fork server compiles it once, so a guest only has to install it."""

    def __init__(self, *, may_read: bool) -> None:
        program = _compile(may_read)
        self._program = ctypes.create_string_buffer(program, len(program))
        self._header = struct.pack(
            "HP", len(program) // _INSTRUCTION_SIZE, ctypes.addressof(self._program)
        )

    def install(self) -> None:
        libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, self._header)


def _compile(may_read: bool) -> bytes:
    from pyseccomp import ALLOW, EQ, ERRNO, LE, LT, MASKED_EQ, Arg, SyscallFilter

    rules = SyscallFilter(ERRNO(errno.EPERM))
    for name in _ALWAYS:
        rules.add_rule(ALLOW, name)
    # A guest must not close its socket, because the host takes an open socket as proof that the
    # guest's process id has not been reused.
    rules.add_rule(ALLOW, "close", Arg(0, LT, SOCKET_FD))
    rules.add_rule(ALLOW, "madvise", Arg(2, LE, _MADV_DONTNEED))
    rules.add_rule(ALLOW, "prctl", Arg(0, EQ, PR_SET_NAME))
    for command in _FUTEX_WAIT_AND_WAKE:
        rules.add_rule(ALLOW, "futex", Arg(1, MASKED_EQ, _FUTEX_COMMAND, command))
    if may_read:
        for name in _TO_READ_FILES:
            rules.add_rule(ALLOW, name)
        beyond_reading = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | os.O_PATH
        rules.add_rule(ALLOW, "openat", Arg(2, MASKED_EQ, beyond_reading, 0))
    with anonymous_file() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
