"""Restores variables from their pickles. One that cannot be loaded does not cost the others."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from sandbox._guest.python.saving import arrays
from sandbox._guest.python.saving.definitions import Definitions, Key, name_of
from sandbox._guest.python.saving.names import KnownNames
from sandbox._guest.python.saving.pickler import Pickler, Seeds
from sandbox._guest.python.stored import Unsavable, fillers
from sandbox._guest.snapshots import NO_LIMIT, Piece, PieceReader, PieceWriter
from sandbox._wire.dataframes import pandas_internals

_DATA = {
    "builtins": {"bool", "int", "float", "complex", "str", "bytes", "range", "list", "dict", "set"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "uuid": {"UUID"},
}
"""The classes that can be loaded where no code from a snapshot may run."""


class _Missing:
    """Takes the place of an object that could not be loaded."""


def read_variables(
    definitions: Definitions, index: list[Any], read: PieceReader, *, data_only: bool
) -> tuple[dict[Key, Any], list[str]]:
    """Return the variables in the order that they had, and the names of what is lost."""
    description, kept, streams, *pandas_release = index
    missing, found = _Missing(), dict[Key, Any]()
    seeds, lost = definitions.seeds_for([] if data_only else description, missing)
    if data_only:
        seeds = [missing] * (len(seeds) + sum(each[-1] for each in (description or [[], []])[1]))
    seeds = [read if each is arrays.READER else each for each in seeds]
    for stream in streams:
        loaded = None
        if id(missing) not in map(id, seeds):
            with suppress(BaseException):
                loaded = _load(_Unpickler, seeds, read, stream, pandas_release)[0]
        if loaded is None:
            tolerant = partial(_TolerantUnpickler, data_only=data_only)
            load = partial(_load, tolerant, seeds, read, stream, pandas_release)
            loaded = _load_what_can_be(definitions.names, seeds, load)
        found |= loaded
    keys = [(module, name) for module, name in kept]
    lost += [key for key in keys if key not in found]
    return {key: found[key] for key in keys if key in found}, list(map(name_of, lost))


class _Input(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _load(
    make: Callable[[Any], Any],
    seeds: list[object],
    read: PieceReader,
    stream: list[Piece],
    pandas_release: list[int],
) -> tuple[dict[Key, Any], Any]:
    """Return a stream's variables, and the unpickler that has loaded them."""
    # Only a pickle can fill the memo of Python's own unpickler.
    seeding = (pickle.NONE + pickle.BINPERSID + pickle.MEMOIZE + pickle.POP) * len(seeds)
    file = io.BufferedReader(_Input(read([seeding + pickle.NONE + pickle.STOP, *stream])))
    unpickler, variables = make(file), {}
    unpickler.seeds, unpickler.pandas_release = iter(seeds), pandas_release
    while file.peek(1):
        if type(item := unpickler.load()) is tuple:  # anything else only completes a variable
            variables[item[:2]] = item[2]
    return variables, unpickler


class _Lookups:
    seeds: Iterator[object]
    pandas_release: list[int]
    """That of the guest that saved the variables."""

    def persistent_load(self, _: None) -> object:
        return next(self.seeds)

    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__":  # what a package has saved by such a name need not be there yet
            raise Unsavable
        found = super().find_class(module, name)  # type: ignore[misc]
        # pandas reads only the pickles of earlier releases. A later one's may load and be wrong:
        # two DataFrames that pandas 3 has yet to copy would change together in pandas 2.
        is_pandas = module.partition(".")[0] == "pandas"
        if is_pandas and self.pandas_release > pandas_internals.release():
            raise Unsavable
        return found


class _Unpickler(_Lookups, pickle.Unpickler):
    pass


_InPython: Any = vars(pickle)["_Unpickler"]


class _TolerantUnpickler(_Lookups, _InPython):  # type: ignore[misc]
    """Continues after an error, and notes the object that it has left missing or incomplete."""

    dispatch = dict(_InPython.dispatch)

    def __init__(self, file: Any, data_only: bool) -> None:
        _InPython.__init__(self, file)
        self.incomplete: dict[int, object] = {}
        self._data_only = data_only

    def find_class(self, module: str, name: str) -> Any:
        with suppress(Exception):
            if not self._data_only or name in _DATA.get(module, ()):
                return super().find_class(module, name)
        return _Missing()

    def make_object(self, opcode: int, operands: int) -> None:
        height, (function, arguments, *_) = len(self.stack) - operands, self.stack[-operands:]
        try:
            if _Missing in map(type, arguments):
                raise Unsavable
            _InPython.dispatch[opcode](self)
        except BaseException:
            if id(function) in map(id, fillers):
                self.incomplete[id(arguments[0])] = arguments[0]
            self.stack[height:] = [_Missing()]

    def change_object(self, opcode: int) -> None:
        try:
            _InPython.dispatch[opcode](self)
        except BaseException:
            self.incomplete[id(self.stack[-1])] = self.stack[-1]


def _tolerate(method: Callable[..., None], opcode: bytes, *more: int) -> None:
    _TolerantUnpickler.dispatch[opcode[0]] = lambda self: method(self, opcode[0], *more)


for _opcode, _operands in ((pickle.REDUCE, 2), (pickle.NEWOBJ, 2), (pickle.NEWOBJ_EX, 3)):
    _tolerate(_TolerantUnpickler.make_object, _opcode, _operands)
for _name in ("BUILD", "APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS"):
    _tolerate(_TolerantUnpickler.change_object, getattr(pickle, _name))


class _Checker(Pickler):
    """Goes through a value as a save does, and fails if it holds anything that is not complete."""

    incomplete: dict[int, object]

    def persistent_id(self, value: object) -> None:
        if type(value) is _Missing or id(value) in self.incomplete:
            raise Unsavable


def _load_what_can_be(
    names: KnownNames, seeds: list[object], load: Callable[[], tuple[dict[Key, Any], Any]]
) -> dict[Key, Any]:
    try:
        loaded, unpickler = load()
    except BaseException:
        return {}
    whole, checker = {}, None
    known = Seeds({id(each): each for each in seeds if type(each) is not _Missing}.values())
    writer = PieceWriter(NO_LIMIT, keeps_parts=False)
    for key, value in loaded.items():
        # One checker serves until it fails, so that what variables share is gone through once.
        checker = checker or _Checker(names, writer, known)
        checker.incomplete = unpickler.incomplete
        try:
            checker.add(value, is_deep=True)
            whole[key] = value
        except BaseException:
            checker = None
    return whole
