"""Decodes what `string.dump` gives in Lua 5.4. The format is that of ldump.c and lopcodes.h."""

import struct
from typing import Any, NamedTuple

(
    MOVE, LOADI, LOADF, LOADK, LOADKX, LOADFALSE, LFALSESKIP, LOADTRUE, LOADNIL, GETUPVAL, SETUPVAL,
    GETTABUP, GETTABLE, GETI, GETFIELD, SETTABUP, SETTABLE, SETI, SETFIELD, NEWTABLE, SELF,
) = range(21)  # fmt: skip
WITH_A_CONSTANT = range(21, 34)
"""The arithmetic on a register and a constant, from ADDI to SHLI."""
ON_TWO_REGISTERS = range(34, 46)
(
    UNM, BNOT, NOT, LEN, CONCAT, CLOSE, TBC, JMP, EQ, LT, LE, EQK, EQI, LTI, LEI, GTI, GEI, TEST,
    TESTSET, CALL, TAILCALL, RETURN, RETURN0, RETURN1, FORLOOP, FORPREP, TFORPREP, TFORCALL,
    TFORLOOP, SETLIST, CLOSURE, VARARG,
) = range(49, 81)  # fmt: skip
SIGNED_BX = 2**16 - 1
SIGNED_JUMP = 2**24 - 1

_HEADER_SIZE = 32
_FIXED_CONSTANTS = {0: None, 1: False, 17: True}
_NUMBER_FORMATS = {3: "=q", 19: "=d"}
_ABSOLUTE_LINE = -128


class Prototype(NamedTuple):
    code: tuple[int, ...]
    constants: list[Any]
    captures: list[tuple[int, int]]
    """For each upvalue, whether it is a register of the enclosing function, and its index there."""
    children: list["Prototype"]
    lines: list[int]
    new_locals: dict[int, int]
    """How many more local variables are in scope at an instruction than at the one before."""
    upvalue_names: list[str | bytes]


def decode(dump: bytes) -> Prototype:
    return _Decoder(dump).function()


class _Decoder:
    def __init__(self, dump: bytes) -> None:
        self._dump, self._at = dump, _HEADER_SIZE

    def function(self) -> Prototype:
        self._text()  # the chunk's name
        line, _ = self._size(), self._size()
        self._at += 3  # the numbers of parameters and of registers, and whether it has `...`
        code = self._unpack(f"={self._size()}I")
        constants = [self._constant() for _ in range(self._size())]
        upvalues = self._unpack(f"{3 * self._size()}B")
        captures = list(zip(upvalues[::3], upvalues[1::3], strict=True))
        children = [self.function() for _ in range(self._size())]
        steps = self._unpack(f"{self._size()}b")
        absolute = {self._size(): self._size() for _ in range(self._size())}
        lines = [
            line := absolute[at] if step == _ABSOLUTE_LINE else line + step
            for at, step in enumerate(steps)
        ]
        new_locals: dict[int, int] = {}
        for _ in range(self._size()):
            _, start, end = self._text(), self._size(), self._size()
            new_locals[start] = new_locals.get(start, 0) + 1
            new_locals[end] = new_locals.get(end, 0) - 1
        names = [self._text() for _ in range(self._size())]
        return Prototype(code, constants, captures, children, lines, new_locals, names)

    def _constant(self) -> Any:
        tag = self._dump[self._at]
        self._at += 1
        if tag in _FIXED_CONSTANTS:
            return _FIXED_CONSTANTS[tag]
        return self._unpack(_NUMBER_FORMATS[tag])[0] if tag in _NUMBER_FORMATS else self._text()

    def _size(self) -> int:
        size = 0
        while True:
            byte = self._dump[self._at]
            size, self._at = size << 7 | byte & 0x7F, self._at + 1
            if byte & 0x80:
                return size

    def _text(self) -> str | bytes:
        """A string that is not UTF-8 stays bytes, as it does when it is sent to the host."""
        size = max(self._size() - 1, 0)
        self._at += size
        data = self._dump[self._at - size : self._at]
        try:
            return data.decode()
        except UnicodeDecodeError:
            return data

    def _unpack(self, format: str) -> tuple[Any, ...]:
        values = struct.unpack_from(format, self._dump, self._at)
        self._at += struct.calcsize(format)
        return values
