"""Memory that two processes can share, by passing a descriptor from one to the other."""

import ctypes
import functools
import io
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_ssize_t
from typing import BinaryIO

_MFD_CLOEXEC = 1


def anonymous_file() -> BinaryIO:
    """Open a new, empty file that has no name."""
    # os.memfd_create is missing from builds of Python for an old C library, such as conda-forge's.
    if create := getattr(_libc(), "memfd_create", None):
        return io.FileIO(_checked(create(b"sandbox", _MFD_CLOEXEC)), "r+")
    import tempfile  # only here, because it would add to the size of every guest

    return tempfile.TemporaryFile()


def attach(descriptor: int, size: int) -> memoryview:
    """Map a file into memory, until the view that this returns has been collected.

    `mmap.mmap` would keep a descriptor open, and so double the number that each sandbox needs.
    """
    libc, access = _libc(), mmap.PROT_READ | mmap.PROT_WRITE
    address = _checked(libc.mmap(0, size, access, mmap.MAP_SHARED, descriptor, 0))
    memory = _array_of(size).from_address(address)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B")


@functools.cache
def _array_of(size: int) -> type[ctypes.Array[ctypes.c_char]]:
    return ctypes.c_char * size


@functools.cache
def _libc() -> ctypes.CDLL:
    """Load the C library on first use, because importing this module must work on Windows too."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = (c_ssize_t, c_size_t, c_int, c_int, c_int, c_long)
    libc.mmap.restype = c_ssize_t
    libc.munmap.argtypes = (c_ssize_t, c_size_t)
    return libc


def _checked(result: int) -> int:
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
