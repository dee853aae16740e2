"""The few C calls that confinement needs and the standard library lacks."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *args: int | bytes) -> int:
    """Call a C function with whole machine words and pointers, raising `OSError` if it fails."""
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def prctl(option: int, first: int | bytes, second: int | bytes = 0) -> None:
    call("prctl", option, first, second, 0, 0)
