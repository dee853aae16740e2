"""Saves all the variables after a run.

They share one pickler, so that their aliases are kept. A pickle counts the objects before it, and
so changes whenever one of those does. That is why a large variable comes first, and why any other
large one has a pickler of its own for as long as it shares nothing with the rest.
"""

import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import combinations
from typing import Any, NamedTuple

from sandbox._guest.python.saving.definitions import Definitions, Key, name_of
from sandbox._guest.python.saving.pickler import LARGE, Pickler, Seeds
from sandbox._guest.python.saving.sets import Census
from sandbox._guest.snapshots import Contents, NoRoom, PieceWriter
from sandbox._wire.bounds import KB
from sandbox._wire.dataframes import pandas_internals

_SECONDS_FOR_A_VARIABLE, _SECONDS_IN_ALL = 3, 5
"""These are of CPU time. The host would end the guest after 10, with all its variables."""
_ROOM_FOR_A_TRIAL = 4 * KB
_LONG_TEXT = KB
_set_timer = signal.setitimer


class _TooSlow(BaseException):
    """Saving a variable has taken too much CPU time."""


class _Save(NamedTuple):
    """One save, which may take several passes."""

    variables: dict[Key, Any]
    seeds: Seeds
    pieces: PieceWriter
    in_reply: bool
    lost: set[Key]


class VariableWriter:
    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._large: list[Key] = []
        self._unsavable: set[Key] = set()
        """Those that were lost at the last save, and probably are again."""
        self._entangled: dict[Key, int] = {}
        """The large ones that share an object with another. These three have each value's id."""
        self._deep: dict[Key, int] = {}
        self._slow: dict[Key, int] = {}
        self._has_sets = False
        """Whether the last pass may have written a set. Finding out which takes time."""
        self._seconds: int | None = None
        """How long the variable that is being saved has taken."""
        self._seconds_in_all = 0
        signal.signal(signal.SIGPROF, self._count_a_second)

    def save(self, pieces: PieceWriter, extras: Mapping[Key, Any], *, in_reply: bool) -> Contents:
        """`extras` are saved like variables, so that variables which hold them still do."""
        definitions = self._definitions
        definitions.names.scan_new_modules()
        with nullcontext() if in_reply else self._timed():
            unchanged = definitions.unchanged(pieces.room if in_reply else None)
            variables = definitions.variables(unchanged) | dict(extras)
            save = _Save(variables, definitions.seeds(unchanged), pieces, in_reply, set())
            streams = self._write(save) if variables else []
        kept = [key for key in variables if key not in save.lost]
        written = [each.output.pieces for each in streams]
        index = [definitions.describe(unchanged), kept, written, *pandas_internals.release()]
        has_dataframes = any(each.has_dataframes for each in streams)
        names = [name_of(key) for key in kept if key not in extras]
        return Contents(index, names, sorted(map(name_of, save.lost)), has_dataframes)

    def _write(self, save: _Save) -> list[Pickler]:
        variables, seeds, pieces, in_reply, lost = save
        for notes in filter(None, (self._entangled, self._deep, self._slow)):
            for key in [key for key in notes if id(variables.get(key)) != notes[key]]:
                del notes[key]
        lost.update(self._slow)
        suspects = self._unsavable.intersection(variables) - lost
        lost.update(key for key in suspects if self._fails_at_once(variables[key], seeds))
        if not (in_reply or self._large):
            # These guesses about what has grown usually save the pass that would find it out.
            self._large = [key for key, value in variables.items() if _is_long(value)][:1]
            self._has_sets = True
        start = pieces.mark()
        # A pickler that has failed cannot be used, so whatever goes wrong begins another pass.
        while (streams := self._pass(save)) is None:
            pieces.take_back(start)
        self._unsavable = lost
        return streams

    def _pass(self, save: _Save) -> list[Pickler] | None:
        """Write the variables that are not lost. Return `None` if that has to be done again."""
        variables, seeds, pieces, in_reply, lost = save
        before = len(lost), len(self._deep)
        large = [key for key in self._large if key in variables and key not in lost]
        apart = [key for key in large[1:] if key not in self._entangled]
        elsewhere = lost.union(large)
        shared = [key for key in large if key not in apart]
        shared += [key for key in variables if key not in elsewhere]
        groups = [shared, *([key] for key in apart)] if shared else []
        streams, sizes = [], {}
        for group in groups:
            stream = Pickler(self._definitions.names, pieces, seeds, only_if_quick=in_reply)
            streams.append(stream)
            census = Census(seeds.ids) if self._has_sets else None
            for key in group:
                sizes[key] = self._add(save, stream, key)
            try:
                stream.finish(census)
            except (NoRoom, MemoryError):
                if in_reply:
                    raise NoRoom from None
                lost.add(max(group, key=sizes.__getitem__))
        found = [key for key, size in sizes.items() if size >= LARGE]
        self._large = [key for key in large if key in found]
        self._large += sorted(set(found) - set(large), key=lambda key: (-sizes[key], key))
        looked, self._has_sets = self._has_sets, any(s.output.may_have_sets for s in streams)
        if before != (len(lost), len(self._deep)) or self._has_sets > looked:
            return None
        if entangled := self._entangled_among(streams, seeds):
            self._entangled |= {apart[at - 1]: id(variables[apart[at - 1]]) for at in entangled}
        return None if entangled or not set(large).issuperset(found) else streams

    def _add(self, save: _Save, stream: Pickler, key: Key) -> int:
        """Write one variable and return its size, or note why that cannot be done."""
        value, pieces, output = save.variables[key], save.pieces, stream.output
        mark, size = pieces.mark(), output.size
        try:
            try:
                self._seconds = 0
                if type(value) in (str, bytes) and len(value) > pieces.room:
                    raise NoRoom  # before pickle makes a copy of it
                stream.add((*key, value), is_deep=key in self._deep)
                if output.size - size >= LARGE:
                    output.flush()
                return output.size - size
            finally:
                self._seconds = None
        except BaseException as error:
            if save.in_reply and isinstance(error, NoRoom | MemoryError | RecursionError):
                raise NoRoom from None
            if isinstance(error, RecursionError) and key not in self._deep:
                self._deep[key] = id(value)
            else:
                save.lost.add(key)
            if isinstance(error, _TooSlow):
                self._slow[key] = id(value)
        pieces.take_back(mark)
        return 0

    def _fails_at_once(self, value: object, seeds: Seeds) -> bool:
        """Try a variable by itself, so that the usual open file does not cost a second pass."""
        pieces = PieceWriter(_ROOM_FOR_A_TRIAL)
        try:
            Pickler(self._definitions.names, pieces, seeds, only_if_quick=True).add(value)
        except BaseException as error:
            return not isinstance(error, NoRoom | MemoryError | RecursionError)
        return False

    @staticmethod
    def _entangled_among(streams: list[Pickler], seeds: Seeds) -> set[int]:
        """Return the positions of the streams that share an object with an earlier one."""
        if len(streams) < 2:
            return set()
        objects = [stream.objects() for stream in streams]
        return {
            second
            for first, second in combinations(range(len(streams)), 2)
            for key in objects[first].keys() & objects[second].keys()
            if key not in seeds.ids
            and key not in streams[first].by_reference
            and _must_be_shared(objects[first][key][1])
        }

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._seconds_in_all = 0
        _set_timer(signal.ITIMER_PROF, 1, 1)
        try:
            yield
        finally:
            _set_timer(signal.ITIMER_PROF, 0)

    def _count_a_second(self, *_: object) -> None:
        self._seconds_in_all += 1
        if self._seconds is not None:
            self._seconds += 1
            if self._seconds > _SECONDS_FOR_A_VARIABLE or self._seconds_in_all > _SECONDS_IN_ALL:
                raise _TooSlow


def _is_long(value: Any) -> bool:
    return type(value) in (list, dict, str, bytes) and len(value) >= KB


def _must_be_shared(value: Any) -> bool:
    if type(value) in (str, bytes):
        return len(value) >= _LONG_TEXT  # a second copy would take the memory twice
    return type(value) is not tuple  # if a tuple's items matter, they are found themselves
