"""A turn from its beginning to its end, which may come several pauses or processes later."""

import secrets
import time
from asyncio import CancelledError
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from orchestrator._core.tree.call_records import CallRecords
from orchestrator._core.tree.checkpoints import Action, TurnProgress
from orchestrator._core.tree.scope import Scope
from orchestrator._limits.tree_limits import AGENTS
from orchestrator._limits.turn_budgets import TurnBudgets
from orchestrator._model.prompts import feedback
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.errors import CancelCall, Paused
from orchestrator._records.trace import EXPOSED_BY, WITHHELD, Node, count_children

if TYPE_CHECKING:
    from orchestrator._model.history.history import History

SNIPPET, CONTRACTS = "s", "c"
"""The first letter of an action's id."""


@dataclass(eq=False)
class TurnState:
    progress: TurnProgress
    budgets: TurnBudgets
    records: CallRecords
    record_progress: Callable[[], None]
    pending: list[ApprovalRequest] = field(default_factory=list)
    undecided: list[ApprovalRequest] = field(default_factory=list)
    """What it had paused for, while it resumes and the decided call has yet to begin."""
    earlier_work: list[Node] = field(default_factory=list)
    """What the current step had done before the turn last paused or was cut short."""
    lost_messages: dict[str, Node] = field(default_factory=dict)
    """The messages to its sub-agents that a crash has lost, until the model is told."""
    script_was_killed: bool = False
    _scope: Scope | None = None
    _clock: float = 0

    @property
    def is_waiting(self) -> bool:
        """Whether it has paused, or has been cut short by a crash or a shutdown."""
        return not (self.progress.ended or self._scope)

    @property
    def can_resume(self) -> bool:
        """A `handle` cannot, and nor can a script that had made no call."""
        return self.is_waiting and (self.progress.by_model or bool(self.progress.action))

    @property
    def work(self) -> list[Node]:
        """All that the current step has done, which the model has not been told about."""
        own = self._scope.node.children[self.progress.reported :] if self._scope else []
        return [*self.earlier_work, *own]

    def run_at(self, scope: Scope) -> None:
        progress = self.progress
        if progress.node != scope.id:
            progress.earlier_nodes = (*progress.earlier_nodes, (progress.node, progress.reported))
            progress.node, progress.reported, progress.shut_down = scope.id, 0, False
            self.earlier_work = feedback.without_unfinished_calls(self.earlier_work)
            if scope.depth == 0:
                counts = {AGENTS: progress.agents_started, **progress.tool_calls}
                scope.turn_counter.counts = Counter(counts)
        if scope.depth == 0:
            scope.turn_counter.record = self.record_progress
        self.pending, self._scope, self._clock = [], scope, time.monotonic()
        self.show_exposure()

    def show_exposure(self) -> None:
        if (scope := self._scope) and scope.exposure:
            scope.node.details[EXPOSED_BY] = list(scope.exposure.sources)
            if scope.depth > 0:
                scope.node.details[WITHHELD] = True
            scope.run.checkpointer.record_scope(scope)

    def restart_clock(self, seconds: float, action_seconds: float) -> None:
        self.progress.seconds, self.progress.action_seconds = seconds, action_seconds
        self._clock = time.monotonic()

    def pause(self, pending: list[ApprovalRequest]) -> None:
        self._catch_up()
        self.pending, self.earlier_work, self._scope = pending, self.work, None
        self.undecided = []

    def end(self) -> None:
        self.progress.ended = True
        self.pending, self.undecided, self.earlier_work, self._scope = [], [], [], None

    def begin_step(self, sub_agents: Iterable[str]) -> None:
        """Note that the model knows of all that has been done so far, unless a step resumes."""
        progress = self.progress
        if self._scope and not progress.action:
            progress.reported = count_children(self._scope.node)
            progress.reports, progress.earlier_nodes, self.earlier_work = (), (), []
            progress.earlier_sub_agents = list(sub_agents)

    def begin_action(self, kind: str) -> Action:
        """Begin an action, or resume the one that is under way."""
        self._catch_up()
        progress, is_resumed = self.progress, bool(self.progress.action)
        if not is_resumed:
            progress.action, progress.action_seconds = kind + secrets.token_hex(10), 0
        return Action(
            progress.action,
            is_resumed,
            progress.action_seconds,
            progress.earlier_sub_agents,
            self.record_progress,
        )

    @asynccontextmanager
    async def action(self, kind: str) -> AsyncIterator[Action]:
        """Run an action in this block. At a pause, it outlasts the block."""
        assert self._scope
        try:
            with self._scope.host_call.resumption.guard():
                yield self.begin_action(kind)
        except Paused:
            raise
        except BaseException:
            await self.end_action()
            raise
        await self.end_action()

    async def end_action(self) -> None:
        """Give up its unfinished calls. A snippet's finished parts are kept for `last_calls`."""
        action, self.progress.action = self.progress.action, ""
        if self._scope:
            self._scope.host_call.resumption.close()
        if not action.startswith(SNIPPET):
            self.records.forget_actions(lambda other: other == action)
        await self.records.give_up()

    def report_early_end(self, error: BaseException, history: "History", keeps_state: bool) -> None:
        """Put what the step under way had done in the history.

        The model may be given another task. It must then know which calls have had their effects,
        and a tool call with no result would be taken for one that is still to be made.
        """
        history.interrupt(feedback.early_end(error, self.work, keeps_state))
        if not isinstance(error, CancelCall):
            history.say(feedback.task_is_over(error))

    def report_interruption(self, history: "History", keeps_state: bool) -> None:
        """Give a result to the step that was under way, if one was."""
        if self.pending:
            report = feedback.denied_by_a_new_task(self.pending, self.work, keeps_state)
        elif self.progress.shut_down:
            report = feedback.early_end(CancelledError(), self.work, keeps_state)
        else:
            report = feedback.interruption(self.work, keeps_state)
        history.interrupt(report)

    def history_if_abandoned(self, history: "History", keeps_state: bool) -> "History":
        """Copy the history, and tell the model in the copy that this turn is over."""
        history = history.copy()
        if self.progress.by_model:
            self.report_interruption(history, keeps_state)
            was_cancelled = self.pending or self.progress.shut_down
            history.say(feedback.task_is_over(CancelledError() if was_cancelled else None))
        if keeps_state and self.lost_messages:
            history.say(feedback.lost_messages(list(self.lost_messages.values())))
        return history

    def as_recorded(self, made_files: Sequence[str]) -> TurnProgress:
        self._catch_up()
        recorded = TurnProgress(**vars(self.progress))  # `replace` is too slow to do at each call
        recorded.made_files = made_files
        return recorded

    def _catch_up(self) -> None:
        if self._scope:
            progress, now = self.progress, time.monotonic()
            progress.seconds += now - self._clock
            progress.action_seconds += now - self._clock
            self._clock = now
            if self._scope.depth == 0:
                counts = dict(self._scope.turn_counter.counts)
                progress.agents_started, progress.tool_calls = counts.pop(AGENTS, 0), counts
