"""Reads the values in a log's entries. They are as hostile as those that a guest sends."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import anyio.lowlevel

from sandbox._host.base.errors import GuestLost
from sandbox._host.base.memory import MemoryAccount
from sandbox._host.base.slices import in_slices
from sandbox._host.functions.calls import FinishedCall, SnippetCall
from sandbox._host.state import log_entries as log
from sandbox._host.state.log_entries import DAMAGED, Unreplayable
from sandbox._host.values import frames
from sandbox._wire.messages import BUILT_IN_CALLS, Call, Done, Interface
from sandbox._wire.pacing import pause

_BYTES_PER_SMALL_BYTE = 32
"""What a small value is counted as taking for each byte of its encoding."""
_CALL = b"\x94" + log.encode(Call.__name__) + log.encode("")


@dataclass
class LoggedRun:
    """All that it takes to replay one run."""

    began: log.RunBegan
    interface: Interface
    imports: list[str] | None
    """What it was allowed to import, if the log says so."""
    held_inputs: dict[str, bytes]
    entries: list[bytes]


def events_in(entries: Sequence[bytes]) -> Iterator[log.Entry]:
    for entry in filter(log.is_event, entries):
        yield log.decode(entry)
        pause()


class LoggedCalls:
    """The calls in the entries of one run, by their numbers. Make it through `in_slices`."""

    def __init__(self, entries: Sequence[bytes]) -> None:
        self.made: dict[int, log.Called] = {}
        self.open: dict[int, log.Called] = {}
        self.answers: dict[int, log.Returned | log.Raised] = {}
        self.why_incomplete: str | None = None
        """Why some calls that had ended are missing."""
        has_ended = False
        for event in events_in(entries):
            match event:
                case log.Called(number):
                    self.made[number] = self.open[number] = event
                case log.Returned(number) | log.Raised(number):
                    self.answers[number] = event
                    self.open.pop(number, None)
                case log.CallCancelled(number):
                    self.open.pop(number, None)
                case log.EndedSnippet():
                    has_ended = True
                case log.RunIncomplete(reason, has_calls=False):
                    self.why_incomplete = self.why_incomplete or reason
        if has_ended:  # that gave up all the other calls
            self.open = {}


async def arguments_of(
    arguments: bytes | memoryview, memory: MemoryAccount, dataframes: bool
) -> tuple[list[Any], dict[str, Any]]:
    """Decode logged arguments within the limits on a guest's call, and count them in `memory`."""
    args, kwargs = await _decode_two(arguments, b"", memory, dataframes)
    if not (isinstance(args, list) and isinstance(kwargs, dict)):
        raise Unreplayable(DAMAGED)
    return args, kwargs


async def finished_calls(
    entries: Sequence[bytes], memory: MemoryAccount, dataframes: bool
) -> list[FinishedCall]:
    """Return the calls to the handler that a run's entries have answers for, as they were begun."""
    finished, calls = [], await in_slices(LoggedCalls, entries)
    if calls.why_incomplete is not None:
        raise Unreplayable(calls.why_incomplete)
    for call in calls.made.values():
        if call.name in ("", *BUILT_IN_CALLS) or not (answer := calls.answers.get(call.number)):
            continue
        args, kwargs = await arguments_of(call.arguments, memory, dataframes)
        made = SnippetCall(call.name, args, kwargs, call.number, False)
        if isinstance(answer, log.Raised):
            finished.append(FinishedCall(made, None, f"{answer.name}: {answer.message}"))
        else:
            result, _ = await _decode_two(answer.value, b"\xc0", memory, dataframes)
            finished.append(FinishedCall(made, result, None))
        if not len(finished) % 32:
            await anyio.lowlevel.checkpoint()
    return finished


def outcome_of(done: Done, is_halted: bool, calls: int) -> log.Outcome:
    if not done.failure:
        return "halted" if is_halted else "finished"
    return "not run" if done.failure.kind in ("syntax", "refused") and not calls else "failed"


def are_same(first: Any, second: Any) -> bool:
    """Compare plain data exactly, except for the order of maps. Call it through `in_slices`."""
    pause()
    if type(first) is not type(second):
        return False
    if isinstance(first, list):
        return len(first) == len(second) and all(map(are_same, first, second))
    if isinstance(first, Mapping):
        return len(first) == len(second) and all(
            key in second and are_same(value, second[key]) for key, value in first.items()
        )
    if isinstance(first, float):
        return repr(first) == repr(second)
    return isinstance(first, int | str | bytes | None) and bool(first == second)


async def _decode_two(
    start: bytes | memoryview, rest: bytes, memory: MemoryAccount, dataframes: bool
) -> tuple[Any, Any]:
    frame = b"".join([_CALL, start, rest])
    if len(frame) < frames.SMALL_FRAME:  # the decoder counts only large ones
        memory.take(_BYTES_PER_SMALL_BYTE * len(frame))
    try:
        call = await frames.decode(frame, memory, dataframes=dataframes)
    except GuestLost:
        raise Unreplayable(DAMAGED) from None
    assert isinstance(call, Call)
    return call.args, call.kwargs
