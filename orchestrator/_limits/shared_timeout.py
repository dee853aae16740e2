"""A timeout that several calls to agents share, such as that of `AgentTool.parallel`.

A snippet's own deadline, `sandbox_timeout`, is set in `_core/code/executor.py`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from orchestrator._limits.ledger import Hold
from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason


class SharedTimeout:
    """Each call enforces the timeout itself, so that its node in the trace shows the timeout."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._at = anyio.current_time() + seconds

    @contextmanager
    def enforced(self, hold: Hold, seconds_used: float = 0) -> Iterator[None]:
        if anyio.current_time() < (deadline := self._at - seconds_used):
            with anyio.move_on_at(deadline) as cancel_scope, hold(cancel_scope):
                yield
            if not cancel_scope.cancelled_caught:
                return
        message = f"The call ran past the timeout of {self._seconds:g} s, and was stopped."
        raise CancelCall(Reason("timeout", message, "timeout", self._seconds, self._seconds))
