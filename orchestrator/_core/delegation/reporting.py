"""Hands a turn's outcome to its caller, along with its exposure to untrusted data."""

from dataclasses import replace

from orchestrator._core.tree.scope import Scope
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.reason import Reason
from orchestrator._records.trace import WITHHELD
from orchestrator._spec.schemas.choices import choices_in, is_among

_NO_DETAILS = "The agent has read untrusted data, so the details are withheld."


def reported(outcome: Ok | Cancel, turn: Scope) -> Ok | Cancel:
    """Expose the caller of `turn`. If its answer is only a choice, pass on that alone instead."""
    if not turn.exposure or outcome.pending:
        return outcome
    assert turn.parent
    returns, is_new = turn.agent.returns, turn.parent.exposure.lacks(turn.exposure.sources)
    if is_new and turn.depth > 0 and returns and (choices := choices_in(returns.json)) is not None:
        turn.node.details[WITHHELD] = True
        if not outcome.ok:
            return Cancel(Reason(outcome.reason.error, _NO_DETAILS), trace=outcome.trace)
        if is_among(outcome.value, choices):  # a schema may allow further keys
            return replace(outcome, files={}, removed=[])
    expose_caller(turn)
    return outcome


def expose_caller(turn: Scope) -> None:
    assert turn.parent
    turn.parent.exposure.add(turn.exposure.sources)
    turn.node.details.pop(WITHHELD, None)
