"""Runs a command's turns to their ends, and asks on the terminal whenever one pauses."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from orchestrator._api.chat import Chat
from orchestrator._api.front_ends import block_on
from orchestrator._api.orchestrator import Orchestrator
from orchestrator._cli import approvals
from orchestrator._cli.progress import TerminalProgress
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.errors import OutcomeError
from orchestrator._records.outcome import Cancel, Outcome
from orchestrator._spec.declarations.agent import AgentLike

T = TypeVar("T")
_Work = Callable[[], Awaitable[Outcome]]


@dataclass
class Turns:
    orc: Orchestrator
    progress: TerminalProgress
    agent_argument: str
    """The `FILE:Agent` that the command was given."""
    is_stored: bool

    def run_once(self, work: _Work, agent: AgentLike, settings: dict[str, Any]) -> Outcome:
        """Take the only turn of `run` or `eval`. It becomes a chat if it has to resume."""
        outcome = self._outcome(work)
        if not outcome.pending:
            return outcome
        left = outcome.pending
        try:
            if approvals.has_terminal():
                unstored = {key: settings[key] for key in settings.keys() & {"model"}}
                resume = partial(self.orc.resume, agent, left[0].conversation, **unstored)
                chat = quietly(self.orc, resume)
                try:
                    outcome = self._answer_all(chat, outcome)
                finally:
                    left = chat.pending
        finally:
            self.explain_pause(left)
        return outcome

    def send(self, chat: Chat, message: str) -> Outcome:
        self.progress.begin_turn()
        return self._answer_all(chat, self._outcome(partial(chat.call, message)))

    def offer_to_resume(self, chat: Chat) -> Outcome | None:
        """Offer to resume a stored chat's last turn, if that has not ended."""
        outcome = None
        if (
            chat.can_continue
            and approvals.has_terminal()
            and block_on(self.orc, approvals.wants_to_continue)
        ):
            outcome = self._outcome(chat.continue_turn)
        return self._answer_all(chat, outcome)

    def explain_pause(self, pending: list[ApprovalRequest]) -> None:
        if pending:
            approvals.explain_pause(pending, self.agent_argument, is_stored=self.is_stored)

    def _answer_all(self, chat: Chat, outcome: Outcome | T) -> Outcome | T:
        """Return the turn's next outcome after all the replies, or `outcome` if there are none."""
        while approvals.has_terminal() and (pending := chat.pending):
            if not (reply := block_on(self.orc, partial(approvals.ask, pending[0]))):
                print(file=sys.stderr)
                break
            latest = self._outcome(partial(reply, chat))
            outcome = replace(latest, trace=self.progress.whole_turn)
        return outcome

    def _outcome(self, work: _Work) -> Outcome:
        try:
            return quietly(self.orc, work)
        except OutcomeError as error:
            return Cancel(error.reason)


def quietly(orc: Orchestrator, work: Callable[[], Awaitable[T]]) -> T:
    # Standard output is kept for the result, so what the user's own code prints is redirected.
    with redirect_stdout(sys.stderr):
        return block_on(orc, work)
