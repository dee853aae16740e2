"""Changes to Python itself, which a fork server makes before it loads anything else."""

import ctypes
import os

_HASH_SLOT = 15
"""The position of `tp_hash` in a type object of Python 3.11, counted in pointers."""
_HASH_SLOT_ID = 59
"""The number by which `PyType_GetSlot` knows that slot."""


def fix_hash_of_none() -> None:
    """Give `None` the same hash in every process, which Python does by itself only from 3.12 on.

    Before that the hash comes from an address, and so does the order of every set that holds
    `None`. Call this before other modules are loaded, because their tables would keep the old hash.
    """
    get_slot = ctypes.pythonapi["PyType_GetSlot"]
    get_slot.restype = ctypes.c_void_p
    slot = ctypes.c_void_p.from_address(
        id(type(None)) + _HASH_SLOT * ctypes.sizeof(ctypes.c_void_p)
    )
    original = slot.value
    if original == get_slot(ctypes.py_object(type(None)), _HASH_SLOT_ID):
        # Of the native functions that take one object, this one always returns 1 for `None`.
        slot.value = ctypes.cast(ctypes.pythonapi.PyObject_Not, ctypes.c_void_p).value
        if hash(None) != 1:
            slot.value = original
    # This table of ctypes' own has `None` as a key, which has to be put in its new place.
    pointer_types = vars(ctypes)["_pointer_type_cache"]
    entries = list(pointer_types.items())
    pointer_types.clear()
    pointer_types.update(entries)


def import_without_fork_hooks(*modules: str) -> None:
    """Import modules, and keep their hooks from running at each fork.

    Those would make every guest copy over a hundred pages, and are not needed: the server has no
    other thread to clean up after, and each interpreter reseeds its own random numbers. Call this
    before anything else has imported the modules, because a hook cannot be removed.
    """
    register = os.register_at_fork
    os.register_at_fork = lambda **hooks: None
    try:
        for name in modules:
            __import__(name)
    finally:
        os.register_at_fork = register
