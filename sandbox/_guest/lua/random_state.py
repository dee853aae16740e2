"""Reads and sets the state of `math.random`, which Lua itself can only seed."""

import ctypes
from typing import Any

_State = ctypes.c_char * 32
"""Lua 5.4's generator is xoshiro256**, whose state is four words of 64 bits."""


class RandomState:
    def __init__(self, runtime: Any) -> None:
        # The state is the whole of a userdata, which the function keeps alive and Lua never moves.
        address = runtime.eval("string.format('%p', select(2, debug.getupvalue(math.random, 1)))")
        self._memory = _State.from_address(int(address, 16))

    def get(self) -> bytes:
        return self._memory.raw

    def set(self, state: bytes) -> None:
        self._memory.raw = state
