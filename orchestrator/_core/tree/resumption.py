"""Keeps a request pending until its call has begun.

A person's decision has to travel down the paused tree, which resumes one turn and one snippet at
each level. A cancellation or an error on the way would unwind all of them, and use the request up.
So until the call begins, either one only withdraws the decision. The tree then pauses again by its
ordinary path, and the cancellation or the error is raised above it. A timeout would unwind them
too, so the clocks of the tree start again only when the call begins.
"""

import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import NamedTuple, Protocol

import anyio
import anyio.lowlevel
from anyio.abc import TaskStatus

from orchestrator._core.tree.checkpoints import TurnProgress
from orchestrator._records.approvals import DENIED, ApprovalRequest
from orchestrator._records.errors import CancelCall, Paused
from orchestrator._records.trace import INTERRUPTED
from sandbox.embedding import CallFailed, task_group

_SECONDS_TO_RESUME = 300
"""How long a clock can be held. A guest's restore and its replay are bounded at less."""
_NOTHING = nullcontext()


class PausedTurn(Protocol):
    progress: TurnProgress
    pending: list[ApprovalRequest]
    undecided: list[ApprovalRequest]

    @property
    def record_progress(self) -> Callable[[], None]: ...

    def pause(self, pending: list[ApprovalRequest]) -> None: ...

    def restart_clock(self, seconds: float, action_seconds: float) -> None: ...


class _Pause(NamedTuple):
    """How a turn stood before it was resumed."""

    pending: list[ApprovalRequest]
    seconds: float
    action_seconds: float


class Resumption:
    """Takes one decision from the host to its call. With no `request`, it does nothing.

    Args:
        request: The id of the request that has been decided.
        is_denial: Whether it was denied. A denial gets past an agent that cannot resume, so that a
            tree can always be moved on.
    """

    def __init__(self, request: str = "", *, is_denial: bool = False) -> None:
        self.request = request
        self.is_open = False
        """Whether the tree is on its way to the call, and has done nothing else."""
        self.is_withdrawn = False
        self.has_arrived = False
        """Whether the call is in this process, and has been reached."""
        self.closed_at = -math.inf
        """When the tree moved on, by the event loop's clock."""
        self._is_denial = is_denial
        self._holds_clocks = bool(request)
        self._clocks: dict[Callable[[float], None], float] = {}
        self._error: Exception | None = None
        self._turns: dict[PausedTurn, _Pause] = {}
        self._waits: set[anyio.CancelScope] = set()

    @asynccontextmanager
    async def shielding(self) -> AsyncIterator[None]:
        """Resume the highest turn in this block. It raises whatever withdrew the decision."""
        self._shield, self.is_open = anyio.CancelScope(shield=True), True
        pause: Paused | None = None
        async with task_group() as tasks:
            try:
                self._watcher: anyio.TaskInfo = await tasks.start(self._withdraw_if_cancelled)
                with self._shield:
                    yield
            except Paused as paused:
                pause = paused
            finally:
                self.is_open = self._holds_clocks = False
                self._turns.clear()
                tasks.cancel_scope.cancel()
        if self.is_withdrawn:
            await anyio.lowlevel.checkpoint_if_cancelled()
        if error := self._error or pause:
            raise error

    def add(self, turn: PausedTurn) -> None:
        """Note a paused turn that is about to resume. The store goes on showing it as paused."""
        if self.is_open:
            progress, turn.undecided = turn.progress, turn.pending
            self._turns[turn] = _Pause(turn.pending, progress.seconds, progress.action_seconds)

    def pause(self, turn: PausedTurn, pending: list[ApprovalRequest]) -> None:
        """Pause a turn. After a withdrawal, it is as it was, and has all the time that it had."""
        turn.pause(pending)
        if self.is_withdrawn and turn in self._turns:
            turn.pending, turn.progress.seconds, turn.progress.action_seconds = self._turns[turn]

    def guard(self) -> AbstractContextManager[None]:
        """Turn a failure in this block into a pause. It goes inside whatever an error would end."""
        return self._guard() if self.is_open else _NOTHING

    def interruptible(self) -> AbstractContextManager[None]:
        """Do as `guard` does, for a wait that a withdrawal can cancel without harm."""
        return self._interruptible() if self.is_open else _NOTHING

    @contextmanager
    def holding(self, set_time_left: Callable[[float], None], seconds: float) -> Iterator[float]:
        """Keep a clock at `seconds` until the call begins. Start it with the yielded time."""
        if not self._holds_clocks:
            yield seconds
            return
        self._clocks[set_time_left] = seconds
        try:
            yield seconds + _SECONDS_TO_RESUME
        finally:
            self._clocks.pop(set_time_left, None)

    @contextmanager
    def holding_deadline(self, timeout: anyio.CancelScope) -> Iterator[None]:
        def set_time_left(seconds: float) -> None:
            timeout.deadline = anyio.current_time() + seconds

        with self.holding(set_time_left, timeout.deadline - anyio.current_time()) as seconds:
            if self._holds_clocks:
                set_time_left(seconds)
            yield

    @contextmanager
    def true_deadlines(self) -> Iterator[None]:
        """Set the held clocks as if they started now, to read them. The block must not await."""
        self._set_clocks(0)
        try:
            yield
        finally:
            self._set_clocks(_SECONDS_TO_RESUME)

    def beginning(self, undo: Callable[[], None]) -> AbstractContextManager[None]:
        """Save in this block that a call begins. The caller must then make it, with no wait."""
        return self._beginning(undo) if self.is_open else _NOTHING

    @contextmanager
    def _beginning(self, undo: Callable[[], None]) -> Iterator[None]:
        self.has_arrived = True
        try:
            with self._interruptible():
                self._show_as_paused(False)
                yield
            self._raise_if_withdrawn()
        except BaseException:  # a withdrawal reaches pydantic-ai's tasks as a cancellation
            undo()
            self._show_as_paused(True)
            raise
        self.close()

    def close(self) -> None:
        """Note that the tree has moved on. From here, errors and cancellation work as usual."""
        if self.is_open:
            self.is_open = self._holds_clocks = self._shield.shield = False
            self.closed_at = anyio.current_time()
            self._set_clocks(0)
            self._clocks.clear()
            for turn, pause in self._turns.items():
                turn.restart_clock(pause.seconds, pause.action_seconds)
            self._show_as_paused(False)
            if self._error:
                self._shield.cancel()

    def _set_clocks(self, spare: float) -> None:
        for set_time_left, seconds in self._clocks.items():
            set_time_left(seconds + spare)

    async def _withdraw_if_cancelled(self, task_status: TaskStatus[anyio.TaskInfo]) -> None:
        task_status.started(anyio.get_current_task())
        try:
            await anyio.sleep_forever()
        finally:
            self._withdraw()

    def _withdraw(self, error: Exception | None = None) -> None:
        if self.is_open and not self.is_withdrawn:
            self.is_withdrawn, self._error = True, error
            for wait in self._waits:
                wait.cancel()

    def _raise_if_withdrawn(self) -> None:
        if self._watcher.has_pending_cancellation():  # it has yet to wake up
            self._withdraw()
        if self.is_open and self.is_withdrawn and self._turns:
            raise Paused(next(iter(self._turns.values())).pending)

    def _show_as_paused(self, is_paused: bool) -> None:
        for turn, pause in self._turns.items():
            turn.undecided = pause.pending if is_paused else []
            turn.record_progress()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        self._raise_if_withdrawn()
        try:
            yield
        except Exception as error:
            if self._turns and not self._is_an_answer(error):
                self._withdraw(error)
                self._raise_if_withdrawn()
            raise

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        with self._guard(), anyio.CancelScope() as wait:
            self._waits.add(wait)
            try:
                yield
            finally:
                self._waits.remove(wait)
        if wait.cancelled_caught:
            raise Paused(next(iter(self._turns.values())).pending if self._turns else [])

    def _is_an_answer(self, error: Exception) -> bool:
        """Say whether an error is what a call comes to, and not a failure to get to it."""
        if isinstance(error, CancelCall):
            is_final = self._is_denial or error.reason.error in (DENIED, INTERRUPTED)
            return is_final or isinstance(error, Paused)
        return isinstance(error, CallFailed)
