"""Writes a session's log, keeps it within its bounds, and knows what a replay could bring back."""

from collections.abc import Collection, Mapping
from typing import cast

from msgspec import Raw, structs

from sandbox._host.log import entries as log
from sandbox._host.log.buffer import Buffer, size_of
from sandbox._host.log.entries import Holding, Log, Unreplayable, encode, is_event
from sandbox._host.log.outline import Lookup, Outline
from sandbox._host.memory import MemoryAccount
from sandbox._wire.bounds import MB
from sandbox._wire.messages import Answer, GuestConfig, Interface, Raise, RawPieces, Return, Run

LOG_SIZE = 32 * MB
"""For the runs that have ended. The run that is under way may add as much again."""
REPLAY_CPU_TIME = 5
"""The seconds that a replay of the runs that have ended may take."""
_SIZE_OF_NAMES_ONLY = MB
_SIZE_WORTH_A_REWRITE = MB
_MOST_ENTRIES = 4 * LOG_SIZE // size_of([b""])

_TOO_LARGE = f"its log would have passed the limit of {LOG_SIZE // MB} MB, or of the host's memory"
_NO_MEMORY = "the host needed the memory that its log took"
_NO_ARGUMENTS = memoryview(b"")
_CALLS_DROPPED = encode(log.RunIncomplete(_TOO_LARGE, has_calls=False))


class SessionLog:
    """The history is the part of the log that a replay of the runs that have ended needs."""

    def __init__(self, config: GuestConfig, lookup: Lookup) -> None:
        self._language = config.language
        self._imports = list(config.imports) if config.language == "python" else None
        self._declared_imports = self._imports
        """These differ from `_imports` in a log that began under other settings."""
        self._lookup = lookup
        self._buffer = Buffer(self._give_way)
        self.problem: str | None = "it has no log"
        """Why the history cannot be replayed."""
        self.run_problem: str | None = None
        """Why the unfinished run cannot be replayed."""
        self.unfinished: log.RunBegan | None = None
        self.open_calls: dict[int, str] = {}
        """The name of each call of the unfinished run that has begun and not ended, by number."""
        self.missing: set[str] = set()
        """The variables that a replay would not bring back, because they are older than the log."""
        self.has_hidden_state = False
        self.cpu_time = 0.0
        self._held: dict[tuple[Holding, str], bytes] = {}
        """The session's own bytes that entries refer to."""
        self._interface: Interface | None = None
        self._keeps_calls = True
        self._run_start = self._size_before_run = 0
        self._previous = slice(0, 0)
        """Where the events of the previous snippet are."""
        self._size_outside_history = 0
        """Their size, if no replay needs them."""

    def adopt(self, given: Log) -> Outline | None:
        """Go on with another session's log. One that cannot be read is as good as none."""
        try:
            if not 0 < given.length <= min(len(given.entries), _MOST_ENTRIES):
                raise Unreplayable(log.DAMAGED)
            entries = list(given.entries[: given.length])
            if size_of(entries) > 4 * LOG_SIZE:
                raise Unreplayable(log.DAMAGED)
            entries = list(map(bytes, entries))  # a database may give other kinds of buffer
            outline = Outline(entries, self._language, self._lookup)
        except Unreplayable as problem:
            self.problem = str(problem)
            return None
        self._buffer.replace(entries, given.id)
        self.problem, self.missing, self._held = outline.problem, outline.missing, outline.held
        self.has_hidden_state, self.cpu_time = outline.has_hidden_state, outline.cpu_time
        self._set_previous(slice(1, outline.runs[0].start if outline.runs else len(entries)), True)
        ended = (run for run in outline.runs[::-1] if run.ended and run.ended.outcome != "not run")
        if previous := next(ended, None):
            self._set_previous(slice(previous.start, previous.end), not previous.is_completed)
        self._size_before_run, self._interface = self._buffer.size, outline.interface
        self._declared_imports = outline.imports
        if run := outline.unfinished:
            self.unfinished, self.run_problem, self._run_start = run.began, run.problem, run.start
            self._size_before_run -= size_of(entries[run.start :])
        self._buffer.limit = self._size_before_run + LOG_SIZE
        self._check_bounds()
        return outline

    @property
    def view(self) -> Log | None:
        return self._buffer.view

    @property
    def interface(self) -> Interface:
        """The one that the last run had."""
        return self._interface or Interface()

    def outline(self) -> Outline:
        """Call it through `in_slices`."""
        return Outline(self._buffer.entries[:], self._language, self._lookup)

    @property
    def history_size(self) -> int:
        size = self._size_before_run if self.unfinished else self._buffer.size
        return size - self._size_outside_history

    @property
    def is_crowding(self) -> bool:
        return self._buffer.is_crowding

    def previous_events(self) -> list[bytes]:
        """Return the entries of the previous snippet, among which are its events."""
        return self._buffer.entries[self._previous]

    def run_events(self) -> list[bytes]:
        return self._buffer.entries[self._run_start :]

    def count_in(self, memory: MemoryAccount) -> None:
        if not self._buffer.count_in(memory) and self._buffer.entries:
            self._give_way()

    def release(self) -> None:
        self._buffer.release()

    def begin(
        self, base: Mapping[Holding, Mapping[str, bytes]], missing: set[str], setup_readings: bytes
    ) -> None:
        """Begin the log anew. Of the old one, it keeps the previous snippet's calls."""
        self._held = {}
        sizes = {kind: self._refer(kind, held) for kind, held in base.items()}
        first = log.Begun(
            log.VERSION,
            self._language,
            sizes["snapshot"].get("", 0),
            sizes["part"],
            sizes["input"],
            sizes["file"],
            sorted(missing),
            setup_readings,
        )
        self._start_with(first, list(filter(is_event, self.previous_events())))
        self.problem, self.missing, self.has_hidden_state, self.cpu_time = None, missing, False, 0
        self._interface = None

    def begin_with_calls(self, entries: list[bytes]) -> None:
        """Hold nothing but the calls among these entries, as those of the previous snippet."""
        if events := list(filter(is_event, entries)):
            self._start_with(log.Begun(log.VERSION, self._language), events)
            self.problem = None
            self.drop_history("its variables were cleared")

    def begin_run(
        self,
        request: Run,
        interface: Interface,
        inputs: dict[str, bytes],
        held_inputs: Mapping[str, bytes],
    ) -> None:
        buffer = self._buffer
        self._size_before_run, buffer.limit = buffer.size, buffer.size + LOG_SIZE
        is_declared = interface is self._interface or interface == self._interface
        self._interface = interface
        if not is_declared or self._declared_imports != self._imports:
            self._declared_imports = self._imports
            self._declare()
        began = log.RunBegan(request.number, request.code, request.max_concurrent_calls)
        self.unfinished, self.run_problem, self._keeps_calls = began, None, True
        fits = True
        if inputs or held_inputs or request.function:
            began.held_inputs, began.function = self._refer("input", held_inputs), request.function
            pieces = cast(RawPieces, request.arguments) if request.function else RawPieces()
            if fits := size_of([*inputs.values(), *pieces]) < LOG_SIZE:
                began = structs.replace(began, inputs=inputs, arguments=b"".join(pieces))
        if not (fits and buffer.add(encode(began))):
            buffer.add_anyway(encode(self.unfinished))
            fits = False
        self._run_start = len(buffer.entries)
        if not fits:
            self.spoil_run(_TOO_LARGE)

    def called(self, number: int, name: str, is_started: bool, arguments: memoryview) -> None:
        self.open_calls[number] = name
        may_fit = self._keeps_calls and len(arguments) < LOG_SIZE
        entry = encode(log.Called(number, name, is_started, arguments)) if may_fit else None
        if not (entry and self._buffer.add(entry)):
            self._note_name_only(log.Called(number, name, is_started, _NO_ARGUMENTS))

    def answered(self, number: int, answer: Answer) -> None:
        self.open_calls.pop(number, None)
        entry: log.Entry | None
        if type(answer) is Return:
            value: Raw = answer.value
            entry = log.Returned(number, memoryview(value)) if len(value) < LOG_SIZE else None
        elif type(answer) is Raise:
            entry = log.Raised(number, answer.name, answer.base, answer.message)
        else:
            entry = log.EndedSnippet(number)
        if not (self._keeps_calls and entry and self._buffer.add(encode(entry))):
            self._note_name_only(log.Cancelled(number))

    def cancelled(self, number: int) -> None:
        self.open_calls.pop(number, None)
        if not (self._keeps_calls and self._buffer.add(encode(log.Cancelled(number)))):
            self._note_name_only(log.Cancelled(number))

    def note(self, event: log.Entry) -> None:
        """Log an event that only a replay needs."""
        if not (self.run_problem or self._buffer.add(encode(event))):
            self._drop_run(_TOO_LARGE)

    def read(self, data: bytes | None) -> None:
        if not self.unfinished:
            return
        if data is None:
            self.spoil_run("it read the clock or random bytes more often than its log can hold")
        else:
            self.note(log.Read(data))

    def spoil_run(self, reason: str) -> None:
        """Note that the unfinished run cannot be replayed. Its calls are still kept."""
        if not self.run_problem:
            self.run_problem = reason
            self._buffer.add_anyway(encode(log.RunIncomplete(reason)))

    def end_run(
        self, outcome: log.Outcome, cpu_time: float = 0, assigned: Collection[str] = ()
    ) -> None:
        buffer, ended = self._buffer, log.RunEnded(outcome, cpu_time)
        if self.missing and self.unfinished and outcome != "killed":
            ended.redefined = sorted(self.missing & {*assigned, *self.unfinished.held_inputs})
            self.missing.difference_update(ended.redefined)
        if outcome != "killed" and self.run_problem:
            self.problem = self.problem or self.run_problem
        if outcome != "not run":
            if self._size_outside_history > _SIZE_WORTH_A_REWRITE:
                self._drop_previous_events()
            self._set_previous(slice(self._run_start, len(buffer.entries)), outcome == "killed")
        buffer.add_anyway(encode(ended))
        self.unfinished = self.run_problem = None
        buffer.limit = buffer.size + LOG_SIZE
        self.open_calls.clear()
        self.cpu_time += cpu_time
        self._check_bounds()

    def files_changed(
        self, written: Mapping[str, bytes], removed: list[str], *, in_place: bool
    ) -> None:
        self.keep_replaced()
        if not self.problem and (written or removed):
            self._add_to_history(log.FilesChanged(self._refer("file", written), removed, in_place))

    def inputs_added(self, names: Collection[str]) -> None:
        self.keep_replaced()
        if not self.problem and names:
            self._add_to_history(log.InputsAdded(list(names)))

    def found_hidden_state(self) -> None:
        if not (self.problem or self.has_hidden_state):
            self.has_hidden_state = True
            self._add_to_history(log.HiddenState())

    def keep_replaced(self) -> None:
        """Copy into the log whatever it refers to that the session no longer holds."""
        if not self._held:
            return
        replaced = [key for key, data in self._held.items() if self._lookup(*key) is not data]
        if size_of([self._held[key] for key in replaced]) + self.history_size > LOG_SIZE:
            self.drop_history(_TOO_LARGE)
        for key in replaced:
            if (data := self._held.pop(key, None)) is not None:
                self._add_to_history(log.Replaced(*key, memoryview(data)))

    def drop_history(self, reason: str) -> None:
        """Note that nothing can be replayed until the log is begun anew, ahead of the next run."""
        self._held = {}
        if not self.problem:
            self.problem = reason
            self._buffer.add_anyway(encode(log.HistoryDropped(reason)))

    def _refer(self, kind: Holding, held: Mapping[str, bytes]) -> log.Sizes:
        self._held |= {(kind, name): data for name, data in held.items()}
        return {name: len(data) for name, data in held.items()}

    def _add_to_history(self, entry: log.Entry) -> None:
        if not self._buffer.add(encode(entry)):
            self.drop_history(_TOO_LARGE)

    def _check_bounds(self) -> None:
        if self.cpu_time > REPLAY_CPU_TIME:
            self.drop_history(f"a replay would take more than {REPLAY_CPU_TIME} s of CPU time")
        elif self.history_size > LOG_SIZE:
            self.drop_history(_TOO_LARGE)

    def _start_with(self, first: log.Begun, previous: list[bytes]) -> None:
        self._buffer.replace([encode(first), *previous])
        self._set_previous(slice(1, 1 + len(previous)), True)

    def _set_previous(self, events: slice, is_outside_history: bool) -> None:
        self._previous = events
        self._size_outside_history = size_of(self.previous_events()) if is_outside_history else 0

    def _drop_previous_events(self) -> None:
        entries, events = self._buffer.entries, self._previous
        rest = [entry for entry in entries[events] if not is_event(entry)]
        self._buffer.replace([*entries[: events.start], *rest, *entries[events.stop :]])
        self._run_start -= len(entries) - len(self._buffer.entries)

    def _note_name_only(self, event: log.Called | log.Cancelled) -> None:
        if self._keeps_calls or self._buffer.size > self._buffer.limit:
            self._drop_run(self.run_problem or _TOO_LARGE)
        else:
            self._buffer.add_anyway(encode(event))

    def _drop_run(self, reason: str) -> None:
        """Keep nothing of the unfinished run's events but which calls are open."""
        buffer = self._buffer
        entries = buffer.entries[: self._run_start]
        entries += [entry for entry in self.run_events() if not is_event(entry)]
        entries.append(encode(log.RunIncomplete(reason, has_calls=False)))
        for number, name in self.open_calls.items():
            entries.append(encode(log.Called(number, name, True, _NO_ARGUMENTS)))
        buffer.replace(entries)
        buffer.limit = buffer.size + _SIZE_OF_NAMES_ONLY
        self.run_problem, self._keeps_calls = reason, False

    def _give_way(self) -> None:
        """Let go of nearly everything, because the host's memory is needed for something else."""
        had_calls = any(map(is_event, self.previous_events()))
        self._start_with(log.Begun(log.VERSION, self._language), [_CALLS_DROPPED] * had_calls)
        self.problem = None
        self.drop_history(_NO_MEMORY)
        if self.unfinished:
            self._size_before_run = self._buffer.size
            self._declare()
            self._buffer.add_anyway(encode(self.unfinished))
            self._run_start = len(self._buffer.entries)
            self._drop_run(_NO_MEMORY)

    def _declare(self) -> None:
        names = self.interface
        entry = log.Declared(names.functions, names.namespaces, names.hint, self._declared_imports)
        self._buffer.add_anyway(encode(entry))
