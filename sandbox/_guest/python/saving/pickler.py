"""Chooses how each object is saved, and writes the pickles to a snapshot's pieces."""

import io
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

from sandbox._guest.python.saving import arrays, classes, functions, sets, standard
from sandbox._guest.python.saving.names import KnownNames, is_importable, is_of_the_guest
from sandbox._guest.python.stored import MODULE, Later, Unsavable
from sandbox._guest.snapshots import NoRoom, Piece, PieceWriter
from sandbox._wire.bounds import KB
from sandbox._wire.values import Named

PROTOCOL = 5
LARGE = 32 * KB
"""A pickle of this size has pieces of its own. Smaller ones are joined until they reach it."""
_SET_OPCODES = re.compile(b"[%b%b]%b" % (pickle.EMPTY_SET, pickle.FROZENSET, pickle.MEMOIZE))


class Seeds:
    """Objects that a new guest has before it loads a pickle, which then only refers to them."""

    def __init__(self, objects: Iterable[object]) -> None:
        pickler = pickle.Pickler(io.BytesIO(), PROTOCOL)
        memo = {id(each): (index, each) for index, each in enumerate(objects)}
        pickler.memo = memo
        self.ids = memo.keys()
        self.memo = pickler.memo
        """Another pickler copies this much faster than it would a dict."""


class _Output:
    """The file to which a pickler writes. A long pickle comes in frames of about 64 kB."""

    def __init__(self, writer: PieceWriter) -> None:
        self.pieces: list[Piece] = []
        self.size = 0
        self.may_have_sets = False
        self._writer = writer
        self._short = bytearray()

    def write(self, data: Any) -> None:
        data = data.raw() if type(data) is pickle.PickleBuffer else data
        self.size += len(data)
        if len(data) >= LARGE:
            self.flush()
            self.pieces += self._writer.write(data)
            self.may_have_sets = True
            return
        self.may_have_sets = self.may_have_sets or _SET_OPCODES.search(data) is not None
        self._short += data
        if len(self._short) >= min(LARGE, self._writer.room):
            self.flush()

    def flush(self) -> None:
        if short := bytes(self._short):
            self._short.clear()
            self.pieces += self._writer.write(short)


class Pickler(pickle.Pickler):
    """Writes pickles one after another. A later one refers to the objects of those before it."""

    def __init__(
        self, names: KnownNames, writer: PieceWriter, seeds: Seeds, *, only_if_quick: bool = False
    ) -> None:
        self.output = _Output(writer)
        super().__init__(self.output, PROTOCOL)
        self.memo = seeds.memo
        self.by_reference: set[int] = set()
        """The ids of the objects that are saved by name, so that they need not be copied."""
        self.has_dataframes = False
        self._names = names
        self._writer = writer
        self._only_if_quick = only_if_quick
        self._reducers: dict[int, Callable[[Any], Any] | None] = {}
        self._put_off: list[Later] | None = None

    def add(self, value: object, *, is_deep: bool = False) -> None:
        """With `is_deep`, instances are filled in afterwards, so a chain is no recursion."""
        self._put_off = [] if is_deep else None
        self.dump(value)
        while batch := self._put_off:
            self._put_off = []
            self.dump(batch)

    def finish(self, census: sets.Census | None) -> None:
        if census and (layouts := census.layouts_of_those_written()):
            self.add(layouts)
        self.output.flush()

    def objects(self) -> dict[int, tuple[int, Any]]:
        """Return all that has been written, by id. This takes longer than the writing did."""
        objects: dict[int, tuple[int, Any]] = self.memo.copy()
        return objects

    def reducer_override(self, value: Any) -> Any:
        try:
            reduce = self._reducers[id(type(value))]
        except KeyError:
            reduce = self._reducers[id(type(value))] = self._reducer_for(type(value))
        if id(value) in self._names.by_id or reduce is _by_name_if_possible:
            if (reference := self._reference_to(value)) is not None:
                self.by_reference.add(id(value))
                return reference
            reduce = self._by_value(value) if reduce is _by_name_if_possible else reduce
        if reduce is None:
            return NotImplemented
        reduction = reduce(value)
        if self._put_off is None or not classes.is_hashed_by_identity(type(value)):
            return reduction
        return self._without_its_state(value, reduction)

    def _without_its_state(self, value: object, reduction: Any) -> Any:
        assert self._put_off is not None
        if reduction is NotImplemented or reduction[0] is not classes.new_instance:
            return reduction
        self._put_off.append(Later(reduction[-1], value, reduction[2]))
        return reduction[:2]

    def _reference_to(self, value: Any) -> Any:
        names = self._names
        if isinstance(value, ModuleType):
            return names.reduce_module(value)
        if isinstance(value, Named):
            return names.reduce_host_function(value)
        if arrays.is_subclass(type(value), "numpy", "dtype"):
            return NotImplemented
        if isinstance(value, type | FunctionType | functions.CachedFunction):
            module = str(value.__module__)
            scope = value.__globals__ if isinstance(value, FunctionType) else {}
            if names.is_the_hosts(module) or names.is_the_hosts(scope.get("__name__", "")):
                return None
            if module == MODULE or (is_importable(value) and not is_of_the_guest(module)):
                return NotImplemented
        return names.reference_to(value)

    def _by_value(self, value: Any) -> Callable[[Any], Any] | None:
        if isinstance(value, FunctionType):
            return functions.reduce_function
        if not isinstance(value, type):
            return functions.reduce_cached_function
        if is_of_the_guest(value.__module__) and is_importable(value):
            raise Unsavable
        return None if classes.is_native(value) else classes.reduce_class

    def _reducer_for(self, kind: type) -> Callable[[Any], Any] | None:
        if issubclass(kind, type | FunctionType | ModuleType | Named | functions.CachedFunction):
            return _by_name_if_possible
        if kind is Later:
            return lambda later: later.reduction
        if reduce := standard.reducer_for(kind):
            return reduce
        module = str(kind.__module__)
        is_saved_by_value = self._names.is_the_hosts(module) or not is_importable(kind)
        is_ours_to_save = is_saved_by_value or issubclass(kind, BaseException)
        if is_ours_to_save and (reduce := classes.instance_reducer(kind)):
            return reduce
        # The rest runs code that may be slow: a package's, or a snippet's own.
        if self._only_if_quick and module.partition(".")[0] not in sys.stdlib_module_names:
            raise NoRoom
        self.has_dataframes |= arrays.is_dataframe_type(kind)
        return arrays.reducer_for(kind, self._writer)


def _by_name_if_possible(value: object) -> None:
    """Stands for the reducer of modules, classes and functions."""
