"""Keeps the events of a chat's running turn, for readers who come and go."""

from orchestrator._api.stream import Stream, stopped
from orchestrator._core.runtime import Runtime
from orchestrator._core.tree.cancellation import Job
from orchestrator._core.tree.listeners import EventBuffer, Listener
from orchestrator._records.errors import OrchestratorError
from orchestrator._records.events import Event
from orchestrator._records.outcome import Cancel, Ok, ResultT

Ending = Ok | Cancel | Exception


class RecordedTurn:
    """One call to a chat. Its models stream their replies while somebody is reading."""

    def __init__(self, *, always_streams: bool = False) -> None:
        self.always_streams = always_streams
        self.listener = Listener(self._add, deltas=always_streams, output=True, is_recording=True)
        self.events = EventBuffer()
        self.readers: list[Watch] = []

    def _add(self, event: Event) -> None:
        self.events.add(event)
        for reader in self.readers:
            reader._buffer.add(event)


class RecordedTurns:
    """A chat's calls that have yet to end, in order, and how the last one ended."""

    def __init__(self, last: Ending | None) -> None:
        self.open: list[RecordedTurn] = []
        self._last = OrchestratorError("this chat has had no turn") if last is None else last

    def end(self, turn: RecordedTurn, ending: Ending | None) -> None:
        """`ending` is `None` if the call was cancelled."""
        self.open.remove(turn)
        readers, turn.readers, trace = turn.readers, [], turn.events.root
        turn.events.close()
        turn.events.take()  # a cast that outlives the turn keeps its listener alive
        turn.listener.deltas = False
        if not trace:  # it was refused before it began, so its readers wait for another
            for reader in readers:
                self.add_reader(reader)
            return
        self._last = stopped(trace) if ending is None else ending
        for reader in readers:
            reader._end(self._last)

    def add_reader(self, reader: "Watch") -> None:
        if not self.open:
            reader._end(self._last)
            return
        turn = next((each for each in self.open if each.events.root), self.open[0])
        turn.events.copy_to(reader._buffer)
        turn.readers.append(reader)
        turn.listener.deltas = True

    def remove_reader(self, reader: "Watch") -> None:
        for turn in self.open:
            if reader in turn.readers:
                turn.readers.remove(reader)
                turn.listener.deltas = turn.always_streams or bool(turn.readers)


class Watch(Stream[ResultT]):
    """A stream of a call that somebody else has made."""

    def __init__(self, runtime: Runtime, turns: RecordedTurns) -> None:
        self._prepare(runtime)
        self._turns = turns

    async def _start(self) -> None:
        self._job = Job()
        self._turns.add_reader(self)

    async def _stop(self) -> None:
        async def leave() -> None:
            self._turns.remove_reader(self)
            self._buffer.close()

        if not self._buffer.is_closed:
            await self._runtime.run(leave)

    def _end(self, ending: Ending) -> None:
        if isinstance(ending, Exception):
            self._error = ending
        else:
            self._outcome = ending
        self._buffer.close()
