"""Runs a command's turns to their ends, and asks on the terminal whenever one pauses."""

import shlex
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from orchestrator._api.chat import Chat
from orchestrator._api.front_ends import block_on
from orchestrator._api.orchestrator import Orchestrator
from orchestrator._cli import questions
from orchestrator._cli.data import TurnData
from orchestrator._cli.options import TurnOptions
from orchestrator._cli.progress import TerminalProgress
from orchestrator._cli.report import check_trace_path, save_trace
from orchestrator._display.text import write
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.errors import ConfigError, OutcomeError
from orchestrator._records.outcome import Cancel, Outcome
from orchestrator._spec.declarations.agent import AgentLike
from orchestrator._spec.declarations.budget import Budget
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.declarations.labels import checked_labels

T = TypeVar("T")
_Work = Callable[[], Awaitable[Outcome]]


class Turns:
    """The turns of one `run`, `eval` or `chat`, with the options that those commands share.

    `agent` is the `FILE:Agent` that the command was given.
    """

    def __init__(self, agent: str, options: TurnOptions, *, streams: bool = False) -> None:
        self.data = TurnData(options)
        self._local = given(model=options.model, isolation=options.isolation)
        """The settings that a store does not keep."""
        defaults = self._local | given(timezone=options.timezone)  # for the sub-agents too
        self.settings = defaults | self.data.keywords() | given(sandbox_timeout=options.timeout)
        """The keywords with which to start the agent."""
        if options.labels:
            self.settings["labels"] = parse_labels(options.labels)
        if limits := given(max_cost=options.max_cost, max_tokens=options.max_tokens):
            self.settings["budget"] = Budget(**limits)
        if options.trace:
            check_trace_path(options.trace)
        self._agent, self._trace, self._is_stored = agent, options.trace, options.store is not None
        self.progress = TerminalProgress(quiet=options.quiet)
        self.orc = Orchestrator(
            Config(**defaults),
            on_event=self.progress,
            deltas=streams and self.progress.is_live,
            store=options.store,
            temporal=options.temporal,
        )

    def close(self) -> None:
        try:
            self.orc.close()
        finally:
            if self._trace and (root := self.progress.whole_turn):  # even after Ctrl-C
                save_trace(root, self._trace)

    def run_once(self, start: Callable[..., Any], agent: AgentLike, task: str) -> Outcome:
        """Take the only turn of `run` or `eval`. It becomes a chat if it has to resume."""
        outcome = self._outcome(partial(start, agent, task, **self.settings))
        left = outcome.pending
        try:
            if left and questions.has_terminal():
                mounts = dict(self.data.named_mounts()) if self._is_stored else {}
                again: dict[str, Any] = self._local | ({"files": mounts} if mounts else {})
                resume = partial(self.orc.resume, agent, left[0].conversation, **again)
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
            and questions.has_terminal()
            and block_on(self.orc, questions.wants_to_continue)
        ):
            outcome = self._outcome(chat.continue_turn)
        return self._answer_all(chat, outcome)

    def explain_pause(self, pending: list[ApprovalRequest]) -> None:
        """Say what is left unanswered as the command ends, and how to answer it later."""
        if not pending:
            return
        if not questions.has_terminal():
            for request in pending:
                write(questions.describe(request), sys.stderr)
            write(
                "There is no terminal to ask on, so nothing was approved or answered.", sys.stderr
            )
        if self._is_stored:
            # The store's URL is left out, because it may hold a password.
            id = pending[0].conversation
            command = shlex.join(["orchestrator", "chat", self._agent, "--resume", id])
            write(f"To resume, run this on a terminal, with the same store: {command}", sys.stderr)
        else:
            write("The run is lost. With --store, it could be resumed later.", sys.stderr)

    def _answer_all(self, chat: Chat, outcome: Outcome | T) -> Outcome | T:
        """Return the turn's next outcome after all the replies, or `outcome` if there are none."""
        while questions.has_terminal() and (pending := chat.pending):
            if not (reply := block_on(self.orc, partial(questions.ask, pending[0]))):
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


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def parse_labels(values: Sequence[str]) -> dict[str, str]:
    """Read the values of --label."""
    labels: dict[str, str] = {}
    for each in values:
        name, equals, value = each.partition("=")
        if not equals:
            raise ConfigError(f"--label takes NAME=VALUE, such as tenant=acme, not {each!r}")
        if labels.setdefault(name, value) != value:
            raise ConfigError(f"--label has two values for {name!r}")
    return checked_labels(labels)


def quietly(orc: Orchestrator, work: Callable[[], Awaitable[T]]) -> T:
    # Standard output is kept for the result, so what the user's own code prints is redirected.
    with redirect_stdout(sys.stderr):
        return block_on(orc, work)
