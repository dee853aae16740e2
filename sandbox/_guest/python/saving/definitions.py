"""Keeps what the setup and the host's modules have defined out of snapshots, until it changes.

Every new guest defines those names again, perhaps from a newer source. After each run their values
are pickled, only to see whether that still gives the same bytes.
"""

import enum
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from importlib.util import MAGIC_NUMBER
from types import CodeType, ModuleType
from typing import Any, TypeAlias

import msgspec

from sandbox._guest.python.saving import arrays
from sandbox._guest.python.saving.classes import is_hashed_by_identity
from sandbox._guest.python.saving.names import KnownNames
from sandbox._guest.python.saving.pickler import Pickler, Seeds
from sandbox._guest.snapshots import NO_LIMIT, NoRoom, PieceWriter

Key: TypeAlias = tuple[str, str]
"""A module's name, and the name of one of its globals."""
MAIN = "__main__"
MISSING = object()
_DIGEST_SIZE = 12
_MODULE_ATTRIBUTES = {
    *vars(ModuleType("")),
    *("__builtins__", "__file__", "__path__", "__warningregistry__", "__conditional_annotations__"),
    "__annotate__",
}


def variables_in(scope: Mapping[Any, Any]) -> dict[str, Any]:
    return {n: v for n, v in scope.items() if type(n) is str and n not in _MODULE_ATTRIBUTES}


def name_of(key: Key) -> str:
    return key[1] if key[0] == MAIN else ".".join(key)


class _Definition(msgspec.Struct):
    value: object
    digest: bytes | None
    """It is `None` if the value cannot be pickled, so that a change to it cannot be seen."""
    objects: list[object]
    """The value, and the objects in it that a variable could hold too."""


class _Fingerprinter(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # it cannot change, and its bytes differ from guest to guest
            return str, (value.co_qualname,)
        return super().reducer_override(value)


class Definitions:
    def __init__(self, names: KnownNames, globals: dict[str, Any]) -> None:
        self.names = names
        self.scopes = {MAIN: globals}
        """The globals of snippets, and those of each of the host's modules that has been loaded."""
        self._sources: dict[str, bytes] = {}
        self._defined: dict[Key, _Definition] = {}
        builtins = globals["__builtins__"], vars(__import__("builtins"))
        self._shared = [names, arrays.READER, globals, *builtins]
        self._seeds = self._first_seeds = Seeds(self._shared)
        self._seeded: list[Key] = []

    def record(self, module: str, scope: dict[str, Any], source: bytes) -> None:
        """Note what the setup or a module has defined, as soon as it has run."""
        self.scopes[module] = scope
        self._sources[module] = sha256(MAGIC_NUMBER + source).digest()[:_DIGEST_SIZE]
        for name, value in variables_in(scope).items():
            digest, pickler = self._fingerprint(value, None)
            self._defined[module, name] = _Definition(value, digest, self._objects(value, pickler))

    def named_variables(self) -> dict[str, Any]:
        """Return the globals of snippets that code can refer to by name."""
        found = variables_in(self.scopes[MAIN])
        return {n: v for n, v in found.items() if n.isidentifier() and n != "__annotations__"}

    def of_the_setup(self) -> dict[str, Any]:
        return {key[1]: each.value for key, each in self._defined.items() if key[0] == MAIN}

    def unchanged(self, room: int | None) -> list[Key]:
        """List the definitions that are as they were. Past `room` bytes, it raises `NoRoom`."""
        found = []
        for key, definition in self._defined.items():
            if definition.digest:
                digest, pickler = self._fingerprint(definition.value, room)
                room = None if room is None else room - pickler.output.size
                if digest == definition.digest:
                    found.append(key)
        return found

    def variables(self, unchanged: Iterable[Key]) -> dict[Key, Any]:
        """Return what has to be saved: all that a new guest would not define in the same way."""
        found = {
            (module, name): value
            for module, scope in self.scopes.items()
            for name, value in variables_in(scope).items()
        }
        for key in unchanged:
            if found.get(key, MISSING) is self._defined[key].value:
                del found[key]
        return found

    def seeds(self, unchanged: list[Key]) -> Seeds:
        if unchanged != self._seeded:
            self._seeds, self._seeded = Seeds(self._distinct_objects(unchanged)), unchanged
        return self._seeds

    def describe(self, unchanged: list[Key]) -> list[Any]:
        """Return what `seeds_for` needs in another guest."""
        if not self._sources:
            return []
        defined = self._defined
        kept = [(*key, defined[key].digest, len(defined[key].objects)) for key in unchanged]
        return [self._sources, kept, [key for key in defined if key[1] not in self.scopes[key[0]]]]

    def seeds_for(self, description: list[Any], missing: object) -> tuple[list[object], list[Key]]:
        """Load the modules and delete the names that another guest had loaded and deleted.

        Returns:
            The objects that its pickles refer to, with `missing` for any that this guest lacks.
            Also the names that the same source has given other values here.
        """
        seeds, different = list(self._shared), []
        sources, kept, deleted = description or ({}, [], [])
        for module in sources:
            try:
                self.names.module(module)
            except BaseException:
                different.append((MAIN, module))
        for module, name, digest, count in kept:
            own = self._defined.get((module, name))
            if own and own.digest == digest and len(own.objects) == count:
                seeds += own.objects
                continue
            is_same_source = self._sources.get(module) == sources[module]
            seeds.append(own.value if own and not is_same_source else missing)
            seeds += [missing] * (count - 1)
            if is_same_source and name in self.scopes[module]:
                different.append((module, name))
        for module, name in deleted:
            self.scopes.get(module, {}).pop(name, None)
        return seeds, different

    def _fingerprint(self, value: object, room: int | None) -> tuple[bytes | None, Pickler]:
        is_quick, writer = room is not None, PieceWriter(room or NO_LIMIT, keeps_parts=False)
        pickler = _Fingerprinter(self.names, writer, self._first_seeds, only_if_quick=is_quick)
        try:
            pickler.add(value)
            pickler.output.flush()
        except BaseException as error:
            if is_quick and isinstance(error, NoRoom):
                raise
            return None, pickler
        pieces = msgspec.msgpack.encode(pickler.output.pieces)
        return sha256(pieces).digest()[:_DIGEST_SIZE], pickler

    def _objects(self, value: object, pickler: Pickler) -> list[object]:
        left_out = {*pickler.by_reference, *self._first_seeds.ids}
        written = sorted(each for key, each in pickler.objects().items() if key not in left_out)
        inner = [each for _, each in written if each is not value and self._has_identity(each)]
        return [value if id(value) not in left_out and self._has_identity(value) else None, *inner]

    def _has_identity(self, value: object) -> bool:
        """Say whether a copy would differ from a value. A copy of a number or a date does not."""
        kind = type(value)
        is_the_hosts = self.names.is_the_hosts(str(kind.__module__))
        if is_the_hosts or value is None or isinstance(value, enum.Enum):
            return is_the_hosts
        return is_hashed_by_identity(kind)

    def _distinct_objects(self, unchanged: list[Key]) -> Iterator[object]:
        """Give each definition's objects, with a stand-in for those that have another position."""
        definitions = [self._defined[key] for key in unchanged]
        # A definition's own value is found again even in a newer setup, so that position is best.
        positions = {id(each.objects[0]): (each, 0) for each in reversed(definitions)}
        yield from self._shared
        for definition in definitions:
            for at, each in enumerate(definition.objects):
                owner, position = positions.setdefault(id(each), (definition, at))
                is_here = each is not None and owner is definition and position == at
                yield each if is_here else object()
