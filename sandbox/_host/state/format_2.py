"""Reads a log in version 1: which runs it has, and what each starts from.

Such a log begins with a base, which is a snapshot, inputs and files, and then has every run since.
It refers by name and size to bytes that are in the next `OldReplaced` entry for that kind and name,
or else are the session's own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import msgspec

from sandbox._host.state import log_entries as log
from sandbox._host.state.log_entries import DAMAGED, Entry, Sizes, Unreplayable
from sandbox._host.state.logged_calls import LoggedRun
from sandbox._host.state.session_log import is_valid
from sandbox._host.state.snapshots import Variables
from sandbox._wire.messages import Interface

Holding: TypeAlias = Literal["snapshot", "part", "input", "file"]


class Base(Entry, tag=1):
    version: int
    language: str
    snapshot: int = 0
    parts: Sizes = {}
    inputs: Sizes = {}
    files: Sizes = {}
    missing: list[str] = []
    """The variables that the guest had, or had lost, and that this base does not hold."""
    setup_readings: bytes = b""


class FilesChanged(Entry, tag=3):
    """The host changes the folder before the next run."""

    written: Sizes
    removed: list[str] = []
    in_place: bool = False


class InputsAdded(Entry, tag=4):
    names: list[str]


class OldReplaced(Entry, tag=5):
    kind: Holding
    name: str
    data: bytes


class OldRunEnded(Entry, tag=7):
    outcome: log.Outcome
    cpu_time: float = 0
    redefined: list[str] = []
    """The names that were missing from the base, and that this run has set."""


class HiddenState(Entry, tag=8):
    """The guest has state outside its variables."""


class RunsDropped(Entry, tag=9):
    """The runs that have ended cannot be replayed."""

    reason: str


_OWN = Base | FilesChanged | InputsAdded | OldReplaced | OldRunEnded | HiddenState | RunsDropped
_SHARED = log.Declared | log.RunBegan | log.RunIncomplete | log.Replaced
_decode = partial(log.decode, decoder=msgspec.msgpack.Decoder(_OWN | _SHARED))
_INCOMPLETE = log.tags_of(log.RunIncomplete)


@dataclass
class FolderChange:
    written: dict[str, bytes]
    removed: list[str]
    in_place: bool


@dataclass
class OldRun(LoggedRun):
    changes_before: list[FolderChange]
    ended: OldRunEnded | None = None
    problem: str | None = None
    """Why it cannot be replayed."""

    @property
    def is_completed(self) -> bool:
        return self.ended is not None and self.ended.outcome != "killed"


class Outline:
    """It raises `Unreplayable` for a log that cannot be read."""

    def __init__(
        self, entries: Sequence[bytes], own: Variables, files: Mapping[str, bytes]
    ) -> None:
        self.runs: list[OldRun] = []
        self.last_changes: list[FolderChange] = []
        """The changes to the folder since the last run began."""
        self.problem: str | None = None
        """Why the runs that have ended cannot be replayed."""
        self.due_inputs: set[str] = set()
        self._unresolved: dict[tuple[Holding, str], list[tuple[dict[str, bytes], int]]] = {}
        """For each kind and name, the maps that are to get its bytes, and the size they expect."""
        self.interface = Interface()
        self.imports: list[str] | None = None
        if not isinstance(base := _decode(entries[0]), Base) or base.language != own.language:
            raise Unreplayable(DAMAGED)
        self.base = base
        self.snapshot = self._refer("snapshot", {"": base.snapshot} if base.snapshot else {})
        self.parts = self._refer("part", base.parts)
        self.inputs = self._refer("input", base.inputs)
        self.files = self._refer("file", base.files)
        self.missing = set(base.missing)
        for entry in entries[1:]:
            if not log.is_event(entry) or entry[1:2] in _INCOMPLETE:
                self._read(_decode(entry))
            if run := self.unfinished:
                run.entries.append(entry)
        held = {"snapshot": {"": own.snapshot}, "part": own.parts, "input": own.inputs}
        for kind, name in list(self._unresolved):
            self._resolve(kind, name, held.get(kind, files).get(name))

    @property
    def unfinished(self) -> OldRun | None:
        return self.runs[-1] if self.runs and not self.runs[-1].ended else None

    @property
    def cpu_time(self) -> float:
        return sum(run.ended.cpu_time for run in self.runs if run.ended)

    def _read(self, entry: log.Entry) -> None:
        run = self.unfinished
        match entry:
            case log.RunBegan() if not run and is_valid(entry):
                inputs = self._refer("input", entry.held_inputs)
                changes, self.last_changes = self.last_changes, []
                self.due_inputs.difference_update(inputs)
                self.runs.append(OldRun(entry, self.interface, self.imports, inputs, [], changes))
            case OldRunEnded() if run and entry.cpu_time >= 0:
                run.ended = entry
                self.missing.difference_update(entry.redefined)
                if run.is_completed:
                    self.problem = self.problem or run.problem
                else:
                    self.due_inputs.update(run.held_inputs)
            case log.RunIncomplete(reason):
                if run:
                    run.problem = reason
            case log.Declared(functions, namespaces, hint, imports):
                self.interface, self.imports = Interface(functions, namespaces, hint), imports
            case FilesChanged(written, removed, in_place):
                change = FolderChange(self._refer("file", written), removed, in_place)
                self.last_changes.append(change)
            case InputsAdded(names):
                self.due_inputs.update(names)
            case OldReplaced(kind, name, data):
                self._resolve(kind, name, data)
            case HiddenState() | log.Replaced():
                pass
            case RunsDropped(reason):
                self.problem = reason
            case _:
                raise Unreplayable(DAMAGED)

    def _refer(self, kind: Holding, sizes: Sizes) -> dict[str, bytes]:
        """Return a map of these names, which gets their bytes once they have been found."""
        found = dict.fromkeys(sizes, b"")
        for name, size in sizes.items():
            self._unresolved.setdefault((kind, name), []).append((found, size))
        return found

    def _resolve(self, kind: Holding, name: str, data: bytes | None) -> None:
        for found, size in self._unresolved.pop((kind, name), ()):
            if data is not None and len(data) == size:
                found[name] = bytes(data)
            elif not self.problem:
                self.problem = "its log does not belong with these variables and files"
