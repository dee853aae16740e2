"""Records the running snippet's calls and their answers, so that a new guest can resume it.

It also keeps the previous snippet's calls, for `last_calls()`. All that is older goes when a run
begins.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import cast

from msgspec import structs

from sandbox._host.base.memory import EvictableAccount, MemoryAccount
from sandbox._host.state import log_entries as log
from sandbox._host.state.log_entries import DAMAGED, Log, Unreplayable, encode, tags_of
from sandbox._wire import bounds
from sandbox._wire.bounds import MB
from sandbox._wire.forking import GuestConfig
from sandbox._wire.messages import Answer, Interface, Raise, RawPieces, Return, RunCode

_BYTES_PER_ENTRY = 128
"""What each entry counts for beside its length. This bounds the number of entries too."""
_SIZE_WORTH_A_REWRITE = MB
_LARGEST_GIVEN = 16 * bounds.LOG_SIZE
_MOST_ENTRIES = 4 * bounds.LOG_SIZE // _BYTES_PER_ENTRY
_MOST_RUNS = 2**53

_TOO_LARGE = (
    f"its log would have passed the limit of {bounds.LOG_SIZE // MB} MB, or of the host's memory"
)
_NO_MEMORY = "the host needed the memory that its log took"
_NO_ARGUMENTS = memoryview(b"")
_FOR_LAST_CALLS = tags_of(log.Called, log.Returned, log.Raised, log.RunIncomplete)
_STRUCTURE = tags_of(log.Declared, log.RunBegan, log.RunEnded, log.SetUp, log.RunIncomplete)
_INCOMPLETE, _REPLACED = tags_of(log.RunIncomplete), tags_of(log.Replaced)


def _size_of(entries: Collection[bytes]) -> int:
    return sum(map(len, entries)) + _BYTES_PER_ENTRY * len(entries)


class _Buffer:
    """Holds a log's entries, and counts them in the host's memory."""

    def __init__(self, evict: Callable[[], None]) -> None:
        self.id = ""
        """It is made for the first view, since most logs are replaced without being read."""
        self.entries: list[bytes] = []
        self.size = 0
        self.limit = 0
        self.memory = EvictableAccount(evict)

    def add(self, entry: bytes) -> bool:
        """Append an entry, unless there is no room for it. Say whether it was appended."""
        size = self.size + len(entry) + _BYTES_PER_ENTRY
        if size > self.limit or not self.memory.grow_to(size):
            return False
        self.size = size
        self.entries.append(entry)
        return True

    def add_anyway(self, entry: bytes) -> None:
        """Append one of the small entries without which the log would not be true."""
        self.size += len(entry) + _BYTES_PER_ENTRY
        self.entries.append(entry)

    def replace(self, entries: list[bytes], id: str = "") -> None:
        """Begin anew with these entries. The views of the old ones stay as they are."""
        self.id, self.entries, self.size = id, entries, _size_of(entries)
        self.memory.resize(self.size)


class SessionLog:
    def __init__(self, config: GuestConfig) -> None:
        self._language = config.language
        self._imports = list(config.imports) if config.language == "python" else None
        self._buffer = _Buffer(self._evict)
        self.runs = 0
        """The number of the last run that began."""
        self.set_up: log.SetUp | None = None
        """The setup of the last guest that had one."""
        self.unfinished: log.RunBegan | None = None
        self.interface = Interface()
        """The one that the last run had."""
        self.imports: list[str] | None = None
        """What the last run was allowed to import, if the log says so."""
        self.problem: str | None = None
        """Why the unfinished run cannot be replayed."""
        self.keeps_calls = True
        """If not, the unfinished run has outgrown the log, which holds only its open calls."""
        self._declared = b""
        self._open_calls: dict[int, bytes] = {}
        """The entry of each call of the unfinished run that has begun and not ended."""
        self._printed = b""
        self._run_start = 0
        self._previous = slice(0, 0)
        """Where the events of the previous snippet are."""

    def adopt(self, given: Log) -> None:
        """Continue another session's log. It raises `Unreplayable` if that cannot be read."""
        if not 0 < given.length <= min(len(given.entries), _MOST_ENTRIES):
            raise Unreplayable(DAMAGED)
        if _size_of(entries := list(given.entries[: given.length])) > _LARGEST_GIVEN:
            raise Unreplayable(DAMAGED)
        entries = list(map(bytes, entries))  # a database may give other kinds of buffer
        first = log.decode(entries[0])
        if not (isinstance(first, log.Begun) and first.language == self._language):
            raise Unreplayable(DAMAGED)
        if not 0 < first.version <= log.VERSION:
            raise Unreplayable("its log was written by a later release")
        self._previous = slice(0, len(entries))
        self.runs = first.runs if first.version > 1 and 0 <= first.runs < _MOST_RUNS else 0
        for position, entry in enumerate(entries):
            if entry[1:2] in _STRUCTURE:
                self._read_structure(log.decode(entry), position)
        self._buffer.replace(entries, given.id)
        self._buffer.limit = _size_of(entries[: self._run_start]) + bounds.LOG_SIZE

    def _read_structure(self, entry: log.Entry, position: int) -> None:
        match entry:
            case log.RunBegan() if not self.unfinished and is_valid(entry):
                self.unfinished = structs.replace(entry, inputs={}, arguments=b"")
                self.runs, self._run_start = entry.number, position + 1
                self._previous = slice(self._previous.start, min(self._previous.stop, position))
            case log.RunEnded(outcome) if self.unfinished:
                self._close_run(outcome, position)
            case log.RunIncomplete(reason, has_calls):
                if self.unfinished:
                    self.problem, self.keeps_calls = reason, self.keeps_calls and has_calls
            case log.Declared(functions, namespaces, hint, imports):
                self.interface, self.imports = Interface(functions, namespaces, hint), imports
            case log.SetUp():
                self.set_up = entry
            case _:
                raise Unreplayable(DAMAGED)

    @property
    def view(self) -> Log | None:
        if not (entries := self._buffer.entries):
            return None
        self._buffer.id = self._buffer.id or os.urandom(16).hex()
        return Log(self._buffer.id, entries, len(entries))

    def previous_events(self) -> list[bytes]:
        """Return the entries that `last_calls()` needs."""
        entries = self._buffer.entries[self._previous]
        return [entry for entry in entries if entry[1:2] in _FOR_LAST_CALLS]

    def run_entries(self) -> list[bytes]:
        """Return the entries of the unfinished run, from the one that begins it."""
        return self._buffer.entries[self._run_start - 1 :]

    def replaced(self, kind: str) -> dict[str, bytes | None]:
        """Return, as the unfinished run found them, the files or inputs that came during it."""
        entries = (entry for entry in reversed(self.run_entries()) if entry[1:2] in _REPLACED)
        found = (cast(log.Replaced, log.decode(entry)) for entry in entries)
        return {each.name: each.data for each in found if each.kind == kind}

    def count_in(self, memory: MemoryAccount) -> None:
        """Count the log under the limits of this account from now on."""
        self._buffer.memory.move_under(memory)
        if not self._buffer.memory.grow_to(self._buffer.size):
            self._evict()

    def release(self) -> None:
        self._buffer.memory.give_back()

    def begin_with(self, previous: list[bytes]) -> None:
        """Hold nothing but these events, as those of the previous snippet."""
        start = [encode(log.Begun(log.VERSION, self._language, self.runs))]
        start += [encode(self.set_up)] if self.set_up else []
        self._buffer.replace(start + previous)
        self._previous = slice(len(start), len(start) + len(previous))

    def shorten(self) -> None:
        """Drop all that neither `last_calls()` nor the unfinished run needs."""
        if self._buffer.entries:
            self._rewrite(self.previous_events(), self.run_entries() if self.unfinished else [])

    def begin_run(
        self,
        request: RunCode,
        interface: Interface,
        inputs: dict[str, bytes],
        held_inputs: Mapping[str, bytes],
    ) -> None:
        if not (self._declared and (interface is self.interface or interface == self.interface)):
            self.interface, self.imports, self._declared = interface, self._imports, b""
        began = log.RunBegan(request.number, request.code, request.max_concurrent_calls)
        self.unfinished, self.runs, self._printed, fits = began, request.number, b"", True
        if inputs or held_inputs or request.function:
            began.held_inputs = {name: len(data) for name, data in held_inputs.items()}
            pieces = cast(RawPieces, request.arguments) if request.function else RawPieces()
            began.function = request.function
            if fits := _size_of([*inputs.values(), *pieces]) < bounds.LOG_SIZE:
                began = structs.replace(began, inputs=inputs, arguments=b"".join(pieces))
        previous = self.previous_events()
        self._rewrite(previous, [encode(began)])
        if not (fits and self._buffer.memory.grow_to(self._buffer.size)):
            self._rewrite(previous, [encode(self.unfinished)])
            self.invalidate(_TOO_LARGE)

    def called(
        self, number: int, name: str, is_started: bool, arguments: memoryview, printed: bytes
    ) -> None:
        """`printed` is the digest of all that the run has printed."""
        if printed != self._printed:
            self._printed = printed
            self.note(log.Printed(printed))
        fits = len(arguments) < bounds.LOG_SIZE
        call = log.Called(number, name, is_started, arguments if fits else _NO_ARGUMENTS)
        self._open_calls[number] = entry = encode(call)
        if not (self.keeps_calls and fits and self._buffer.add(entry)):
            self._add_past_the_limit(entry)

    def set_open_calls(self, calls: Iterable[log.Called]) -> None:
        """Hold on to these calls whatever their size, so that the host can make them later."""
        self._open_calls = {call.number: encode(call) for call in calls}
        if not self.keeps_calls:
            self._drop_finished_calls(_TOO_LARGE)

    def answered(self, number: int, answer: Answer) -> None:
        entry: log.Entry | None
        if type(answer) is Return:
            fits = len(answer.value) < bounds.LOG_SIZE
            entry = log.Returned(number, memoryview(answer.value)) if fits else None
        elif type(answer) is Raise:
            entry = log.Raised(number, answer.name, answer.base, answer.message)
        else:
            entry = log.EndedSnippet(number)
        self._close_call(number, entry)

    def cancelled(self, number: int) -> None:
        self._close_call(number, log.CallCancelled(number))

    def note(self, event: log.Entry) -> None:
        """Log an event that only a replay needs."""
        if not (self.problem or self._buffer.add(encode(event))):
            self._drop_finished_calls(_TOO_LARGE)

    def read(self, data: bytes | None) -> None:
        if not self.unfinished:
            return
        if data is None:
            self.invalidate("it read the clock or random bytes more often than its log can hold")
        else:
            self.note(log.Read(data))

    def invalidate(self, reason: str) -> None:
        """Note that the unfinished run cannot be replayed. Its calls are still kept."""
        if not self.problem:
            self.problem = reason
            self._buffer.add_anyway(encode(log.RunIncomplete(reason)))

    def keep_calls_from_now_on(self, reason: str) -> None:
        """Let `last_calls()` give the open calls' answers, even if earlier calls were dropped."""
        began, *events = (entry for entry in self.run_entries() if entry[1:2] not in _INCOMPLETE)
        self.problem, self.keeps_calls = reason, True
        self._rewrite([], [began, encode(log.RunIncomplete(reason)), *events])
        self._buffer.limit = self._buffer.size + bounds.LOG_SIZE

    def end_run(self, outcome: log.Outcome) -> None:
        self._close_run(outcome, len(self._buffer.entries))
        self._buffer.add_anyway(encode(log.RunEnded(outcome)))

    def _close_run(self, outcome: log.Outcome, end: int) -> None:
        self.runs -= outcome == "killed"  # none of its code is left, so its number is free
        if outcome != "not run":
            self._previous = slice(self._run_start, end)
        self.unfinished, self.problem, self.keeps_calls = None, None, True
        self._open_calls.clear()

    def _close_call(self, number: int, entry: log.Entry | None) -> None:
        self._open_calls.pop(number, None)
        if not (self.keeps_calls and entry and self._buffer.add(encode(entry))):
            self._add_past_the_limit(encode(log.CallCancelled(number)))

    def _add_past_the_limit(self, entry: bytes) -> None:
        """Note that a call has begun or ended, in a log that has no room for finished calls."""
        if self.keeps_calls or self._buffer.size > self._buffer.limit:
            self._drop_finished_calls(_TOO_LARGE)
        else:
            self._buffer.add_anyway(entry)

    def _rewrite(self, previous: list[bytes], run: list[bytes]) -> None:
        self.begin_with(previous)
        if run:
            if not self._declared:
                names = self.interface
                declared = log.Declared(names.functions, names.namespaces, names.hint, self.imports)
                self._declared = encode(declared)
            buffer = self._buffer
            buffer.add_anyway(self._declared)
            buffer.limit, self._run_start = buffer.size + bounds.LOG_SIZE, len(buffer.entries) + 1
            for entry in run:
                buffer.add_anyway(entry)

    def _drop_finished_calls(self, reason: str) -> None:
        """Keep nothing of the unfinished run but its code and its open calls."""
        self.problem, self.keeps_calls = reason if self.keeps_calls else self.problem, False
        incomplete = encode(log.RunIncomplete(self.problem or reason, has_calls=False))
        run = [encode(self.unfinished), incomplete, *self._open_calls.values()]
        self._rewrite(self.previous_events(), run)
        self._buffer.limit = self._buffer.size + _size_of(run) + _SIZE_WORTH_A_REWRITE

    def _evict(self) -> None:
        """Let go of nearly everything, because the host's memory is needed for something else."""
        dropped = encode(log.RunIncomplete(_NO_MEMORY, has_calls=False))
        previous = [dropped] if self.previous_events() else []
        self.release()
        self.begin_with(previous)
        if self.unfinished:
            self._drop_finished_calls(_NO_MEMORY)


def is_valid(began: log.RunBegan) -> bool:
    return (
        len(began.code) <= bounds.MAX_CODE_SIZE
        and 0 <= began.number < _MOST_RUNS
        and 0 < began.max_concurrent_calls <= bounds.CONCURRENT_CALLS
    )
