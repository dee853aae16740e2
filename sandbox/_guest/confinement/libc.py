"""The few C calls that confinement needs and the standard library lacks."""

import ctypes
import os
import time

_libc = ctypes.CDLL(None, use_errno=True)
_SECONDS_TO_EXIT = 0.0001


def call(function: str, *args: int | bytes) -> int:
    """Call a C function with whole machine words and pointers, raising `OSError` if it fails."""
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def can_start_a_thread() -> bool:
    """Start a thread that ends at once, and wait until the kernel no longer counts it."""
    thread, others = ctypes.c_void_p(), _count_threads()
    if _libc.pthread_create(ctypes.byref(thread), None, _libc.getpid, None):
        return False
    _libc.pthread_join(thread, None)
    while _count_threads() > others:
        time.sleep(_SECONDS_TO_EXIT)
    return True


def _count_threads() -> int:
    return len(os.listdir("/proc/self/task"))  # noqa: PTH208


def prctl(option: int, first: int | bytes, second: int | bytes = 0) -> None:
    call("prctl", option, first, second, 0, 0)
