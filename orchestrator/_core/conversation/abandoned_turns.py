"""Tells a model about a turn that ended in the middle of a step, or that is not to resume."""

from asyncio import CancelledError

from orchestrator._core.conversation.turn_state import TurnState
from orchestrator._model.history.history import History
from orchestrator._model.prompts import feedback
from orchestrator._records.errors import CancelCall


def report_early_end(
    error: BaseException, turn: TurnState, history: History, keeps_state: bool
) -> None:
    """Put what the step under way had done in the history.

    The model may be given another task. It must then know which calls have had their effects, and
    a tool call with no result would be taken for one that is still to be made.
    """
    history.interrupt(feedback.early_end(error, turn.work, keeps_state))
    if not isinstance(error, CancelCall):
        history.say(feedback.task_is_over(error))


def report_interruption(turn: TurnState, history: History, keeps_state: bool) -> None:
    """Give a result to the step that was under way, if one was."""
    if turn.pending:
        report = feedback.denied_by_a_new_task(turn.pending, turn.work, keeps_state)
    elif turn.progress.shut_down:
        report = feedback.early_end(CancelledError(), turn.work, keeps_state)
    else:
        report = feedback.interruption(turn.work, keeps_state)
    history.interrupt(report)


def report_abandoned(turn: TurnState, history: History, keeps_state: bool) -> None:
    if turn.progress.by_model:
        report_interruption(turn, history, keeps_state)
        was_cancelled = turn.pending or turn.progress.shut_down
        history.say(feedback.task_is_over(CancelledError() if was_cancelled else None))
    if keeps_state and turn.lost_messages:
        history.say(feedback.lost_messages(list(turn.lost_messages.values())))
