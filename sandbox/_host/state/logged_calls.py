"""Reads the values in a log's entries. They are as hostile as those that a guest sends."""

from collections.abc import Mapping, Sequence
from typing import Any

import anyio.lowlevel

from sandbox._host.base.errors import GuestLost
from sandbox._host.base.memory import MemoryAccount
from sandbox._host.base.slices import in_slices
from sandbox._host.functions.calls import FinishedCall, SnippetCall
from sandbox._host.state import log_entries as log
from sandbox._host.state.log_entries import DAMAGED, Unreplayable
from sandbox._host.values import frames
from sandbox._wire.messages import BUILT_IN_CALLS, Call, Done
from sandbox._wire.pacing import pause

_BYTES_PER_SMALL_BYTE = 32
"""What a small value is counted as taking for each byte of its encoding."""
_CALL = b"\x94" + log.encode(Call.__name__) + log.encode("")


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
    finished = []
    for count, (call, answer) in enumerate(await in_slices(_answered, entries), 1):
        args, kwargs = await arguments_of(call.arguments, memory, dataframes)
        made = SnippetCall(call.name, args, kwargs, call.number, False)
        if isinstance(answer, log.Raised):
            finished.append(FinishedCall(made, None, f"{answer.name}: {answer.message}"))
        else:
            result, _ = await _decode_two(answer.value, b"\xc0", memory, dataframes)
            finished.append(FinishedCall(made, result, None))
        if not count % 32:
            await anyio.lowlevel.checkpoint()
    return finished


def outcome_of(done: Done, is_halted: bool, calls: int) -> log.Outcome:
    if not done.failure:
        return "halted" if is_halted else "finished"
    return "not run" if done.failure.kind in ("syntax", "refused") and not calls else "failed"


def calls_in(entries: Sequence[bytes]) -> tuple[set[str], dict[int, log.Called]]:
    """Return the functions that a run has called, and its open calls. Use `in_slices`."""
    called, open_calls = set(), {}
    for entry in filter(log.is_event, entries):
        match event := log.decode(entry):
            case log.Called():
                called.add(event.name)
                open_calls[event.number] = event
            case log.Returned() | log.Raised() | log.Cancelled():
                open_calls.pop(event.number, None)
            case log.EndedSnippet():  # that gave up all the other calls
                return called, {}
        pause()
    return called, open_calls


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


def _answered(entries: Sequence[bytes]) -> list[tuple[log.Called, log.Returned | log.Raised]]:
    calls: dict[int, log.Called] = {}
    answers: dict[int, log.Returned | log.Raised] = {}
    for entry in filter(log.is_event, entries):
        match event := log.decode(entry):
            case log.Called() if event.name and event.name not in BUILT_IN_CALLS:
                calls[event.number] = event
            case log.Returned() | log.Raised():
                answers[event.number] = event
            case log.RunIncomplete(reason, has_calls=False):
                raise Unreplayable(reason)
        pause()
    return [(call, answers[number]) for number, call in calls.items() if number in answers]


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
