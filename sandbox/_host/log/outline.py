"""Reads which runs a log has, and what each starts from. The log may come from anywhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sandbox._host.log import entries as log
from sandbox._host.log.entries import DAMAGED, Holding, Unreplayable
from sandbox._host.slices import pause
from sandbox._wire import bounds
from sandbox._wire.messages import Interface

_MOST_RUNS = 2**53

Lookup: TypeAlias = Callable[[Holding, str], bytes | None]
"""Finds bytes that the session holds now."""


@dataclass
class Reference:
    size: int
    data: bytes | memoryview = b""


References: TypeAlias = dict[str, Reference]


@dataclass
class FolderChange:
    written: References
    removed: list[str]
    in_place: bool


@dataclass
class LoggedRun:
    began: log.RunBegan
    interface: Interface
    inputs: References
    changes_before: list[FolderChange]
    start: int
    """The position of its first event."""
    end: int
    ended: log.RunEnded | None = None
    problem: str | None = None
    """Why it cannot be replayed."""
    imports: list[str] | None = None
    """What it was allowed to import, if the log says so."""

    @property
    def is_completed(self) -> bool:
        return self.ended is not None and self.ended.outcome != "killed"


class Outline:
    """Make it through `in_slices`. It raises `Unreplayable` for a log that cannot be read."""

    def __init__(self, entries: Sequence[bytes], language: str, lookup: Lookup) -> None:
        self.entries = entries
        self.runs: list[LoggedRun] = []
        self.last_changes: list[FolderChange] = []
        """The changes to the folder since the last run began."""
        self.problem: str | None = None
        """Why the runs that have ended cannot be replayed."""
        self.has_hidden_state = False
        self.due_inputs: set[str] = set()
        self.held: dict[tuple[Holding, str], bytes] = {}
        """The session's own bytes that the log refers to."""
        self._unresolved: dict[tuple[Holding, str], list[Reference]] = {}
        self.interface = Interface()
        self.imports: list[str] | None = None
        self.base = base = _first_entry(entries, language)
        self.snapshot = self._refer("snapshot", {"": base.snapshot} if base.snapshot else {})
        self.parts = self._refer("part", base.parts)
        self.inputs = self._refer("input", base.inputs)
        self.files = self._refer("file", base.files)
        self.missing = set(base.missing)
        for position in range(1, len(entries)):
            if log.is_in_outline(entries[position]):
                self._read(log.decode(entries[position]), position)
                pause()
            elif not position % 1024:
                pause()
        for key in list(self._unresolved):
            if (data := lookup(*key)) is not None:
                self.held[key] = data
            self._resolve(key, data)

    @property
    def unfinished(self) -> LoggedRun | None:
        return self.runs[-1] if self.runs and not self.runs[-1].ended else None

    @property
    def cpu_time(self) -> float:
        return sum(run.ended.cpu_time for run in self.runs if run.ended)

    def _read(self, entry: log.Entry, position: int) -> None:
        run = self.unfinished
        match entry:
            case log.RunBegan() if not run:
                self._begin_run(entry, position)
            case log.RunEnded() if run and entry.cpu_time >= 0:
                run.ended, run.end = entry, position
                self.missing.difference_update(entry.redefined)
                if run.is_completed:
                    self.problem = self.problem or run.problem
                else:
                    self.due_inputs.update(run.inputs)
            case log.RunIncomplete(reason):
                if run:
                    run.problem = reason
            case log.Declared(functions, namespaces, hint, imports):
                self.interface, self.imports = Interface(functions, namespaces, hint), imports
            case log.FilesChanged(written, removed, in_place):
                change = FolderChange(self._refer("file", written), removed, in_place)
                self.last_changes.append(change)
            case log.InputsAdded(names):
                self.due_inputs.update(names)
            case log.Replaced(kind, name, data):
                self._resolve((kind, name), data)
            case log.HiddenState():
                self.has_hidden_state = True
            case log.HistoryDropped(reason):
                self.problem = reason
            case _:
                raise Unreplayable(DAMAGED)

    def _begin_run(self, began: log.RunBegan, position: int) -> None:
        if len(began.code) > bounds.MAX_CODE_SIZE or not 0 <= began.number < _MOST_RUNS:
            raise Unreplayable(DAMAGED)
        if not 0 < began.max_concurrent_calls <= bounds.CONCURRENT_CALLS:
            raise Unreplayable(DAMAGED)
        inputs = self._refer("input", began.held_inputs)
        changes, self.last_changes = self.last_changes, []
        self.due_inputs.difference_update(inputs)
        start, end = position + 1, len(self.entries)
        self.runs.append(
            LoggedRun(began, self.interface, inputs, changes, start, end, imports=self.imports)
        )

    def _refer(self, kind: Holding, sizes: log.Sizes) -> References:
        references = {}
        for name, size in sizes.items():
            references[name] = Reference(size)
            self._unresolved.setdefault((kind, name), []).append(references[name])
            pause()
        return references

    def _resolve(self, key: tuple[Holding, str], data: bytes | memoryview | None) -> None:
        for reference in self._unresolved.pop(key, ()):
            if data is not None and len(data) == reference.size:
                reference.data = data
            elif not self.problem:
                self.problem = "its log does not belong with these variables and files"


def contents(references: References) -> dict[str, bytes]:
    """Return the bytes that are referred to. Call it through `in_slices`."""
    found = {}
    for name, reference in references.items():
        found[name] = bytes(reference.data)
        pause()
    return found


def _first_entry(entries: Sequence[bytes], language: str) -> log.Begun:
    base = log.decode(entries[0]) if entries else None
    if not isinstance(base, log.Begun):
        raise Unreplayable(DAMAGED)
    if base.version != log.VERSION:
        raise Unreplayable("its log was written by a later release")
    if base.language != language:
        raise Unreplayable("its log is of another language")
    return base
