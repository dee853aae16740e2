"""Rebuilds a conversation from its last checkpoint, after a stop or a crash."""

from dataclasses import replace
from typing import Any

from orchestrator._core.conversation.conversation import Conversation
from orchestrator._core.conversation.turn_state import TurnState
from orchestrator._core.delegation.agent_calls import admit_restored_agent
from orchestrator._core.delegation.delegator import Delegator
from orchestrator._core.tree.checkpoints import Checkpoint
from orchestrator._core.tree.scope import Scope, logger
from orchestrator._limits.turn_budgets import TurnBudgets
from orchestrator._model.prompts import feedback
from orchestrator._records.trace import EXPOSED_BY, WITHHELD
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.attachments import AttachedTask


class RestoredConversation(Conversation):
    """A conversation that may have begun in another process.

    If its last turn had paused or been cut short, that turn waits, as one that paused here does.
    """

    async def open(self, scope: Scope) -> None:
        inside = replace(scope)
        inside.enter_agent(self)
        # A root agent cannot be claimed while it has a live owner. But a sub-agent always goes to
        # the run that owns its caller, and a queued call to the last worker that was given it.
        even_if_owned = inside.depth > 0 or bool(scope.queued_call)
        if checkpoint := await self._checkpointer.claim(
            self.id, self.spec.name, self.top_id, even_if_owned=even_if_owned
        ):
            try:
                await self._restore(checkpoint, inside)
            except BaseException:
                await self.aclose()
                raise
            self._checkpointer.record_conversation(self)

    async def _resume(self, given: AttachedTask, turn: TurnState, scope: Scope) -> Any:
        if turn.can_resume and not turn.progress.has_log and self.history:
            # Nothing says which calls of this step were made, so the step itself cannot resume.
            turn.report_interruption(self.history, keeps_state=True)
            turn.progress.has_log = True
        await self._checkpointer.refresh(turn.budgets.share_all(self._targets()))
        return await super()._resume(given, turn, scope)

    async def _restore(self, checkpoint: Checkpoint, scope: Scope) -> None:
        self.exposure.sources = tuple(checkpoint.exposed_by)
        self.steering[:] = checkpoint.steering
        self.workspace.input_names = checkpoint.input_names
        self.workspace.description = checkpoint.description
        self._records.restore(checkpoint.calls)
        progress = checkpoint.progress
        self.turn = turn = self._state_for(replace(progress)) if progress else None
        if checkpoint.variables or checkpoint.files is not None or checkpoint.log:
            kept = self._services.kept_sandboxes
            self.workspace.executor.restore(self.spec, checkpoint, self._mounts, kept, self.id)
        await self._restore_sub_agents(checkpoint, scope)
        if checkpoint.messages:
            from orchestrator._model.history.history import (
                History,  # only now, as it loads pydantic-ai
            )

            self.history = History(self.id, checkpoint.messages)
            self.history.compaction = checkpoint.compaction or self.history.compaction
        if not checkpoint.pending:  # no turn is left that would resume other sub-agents
            self._end_kept_sandboxes()
        lost = await self._checkpointer.unanswered(checkpoint) if self.history else {}
        if turn and turn.is_waiting:
            turn.pending, turn.lost_messages = list(checkpoint.pending), lost
            await self._restore_work(turn)
        elif self.history and lost:
            self._checkpointer.record_reported(lost)
            self.history.say(feedback.lost_messages(list(lost.values())))

    async def _restore_work(self, turn: TurnState) -> None:
        progress = turn.progress
        for node, reported in (*progress.earlier_nodes, (progress.node, progress.reported)):
            work = await self._checkpointer.stored_children(node)
            turn.earlier_work = (
                feedback.without_unfinished_calls(turn.earlier_work) + work[reported:]
            )
        self.workspace.restore_changed_names(progress.made_files)
        # After a shutdown, the trace can have results that came later than the checkpoint.
        for call in feedback.calls_in(turn.earlier_work):
            if WITHHELD not in call.details:
                self.exposure.add(call.details.get(EXPOSED_BY, ()))
        self.set_paused(bool(turn.pending))

    async def _restore_sub_agents(self, checkpoint: Checkpoint, scope: Scope) -> None:
        delegator = Delegator(self._services.agents, TurnBudgets(), self._sub_agents, self._records)
        idle_timeout = self.spec.config.sub_agent_idle_timeout
        targets = {each.name: each for each in self._targets() if each.callee.takes_free_text}
        for id, name in checkpoint.sub_agents.items():
            if name in targets:
                await delegator.start(
                    targets[name], scope, idle_timeout, stored_id=id, admit=admit_restored_agent
                )
            else:
                logger.warning("%s no longer lists %s, so %s is stopped", self.spec.name, name, id)

    def _targets(self) -> list[Target]:
        return [*map(Target, self.spec.sub_agents.values()), *self.spec.contract_targets().values()]
