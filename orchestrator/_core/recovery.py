"""Rebuilds a conversation from its last checkpoint, after a stop or a crash."""

from dataclasses import replace
from typing import Any

from orchestrator._core.admission import admit_restored_agent
from orchestrator._core.checkpoints import Checkpoint
from orchestrator._core.conversation import Conversation
from orchestrator._core.delegator import Delegator
from orchestrator._core.scope import Scope, logger
from orchestrator._limits.turn_budgets import TurnBudgets
from orchestrator._model import feedback
from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason
from orchestrator._records.trace import INTERRUPTED
from orchestrator._spec.agent_spec import Target
from orchestrator._spec.attachments import AttachedTask

_NOT_REPEATED = Reason(
    INTERRUPTED,
    "The agent's worker died, or fell silent, while the agent was at work. It was not run again, "
    "since it may already have had effects.",
)


class RestoredConversation(Conversation):
    """A conversation that may have begun in another process.

    If a crash cut its last turn short, the model is told what had been done. That turn is over,
    unless the very call that it was answering arrives again, as a queued call does.
    """

    async def open(self, scope: Scope) -> None:
        inside = replace(scope)
        inside.enter_agent(self)
        if checkpoint := await self._checkpointer.claim(self, inside):
            try:
                await self._restore(checkpoint, inside)
            except BaseException:
                await self.aclose()
                raise
            self._checkpointer.record_conversation(self)

    async def _begin_turn(self, given: AttachedTask, budgets: TurnBudgets, scope: Scope) -> Any:
        earlier = self._progress
        if not earlier or earlier.key != scope.turn_id:
            return await super()._begin_turn(given, budgets, scope)
        # This turn began elsewhere. Only a model can go on with it, as its history has the task.
        self._progress = replace(earlier, node=scope.id)
        if earlier.ended or not earlier.by_model:
            raise CancelCall(_NOT_REPEATED)
        await self._checkpointer.refresh(budgets.share_all(self._targets()))
        self._workspace.continue_turn(given.attachments)
        return given.task

    async def _restore(self, checkpoint: Checkpoint, scope: Scope) -> None:
        progress = checkpoint.progress
        cut_short = progress if progress and not progress.ended else None
        goes_on = bool(cut_short and cut_short.key == scope.host_call.id)
        # Variables and sub-agents that last for one turn end with it, also if a crash ended it.
        keeps_state = not cut_short or goes_on or self.spec.config.binding_scope == "conversation"
        if keeps_state:
            self._workspace.lasting = checkpoint.lasting
            await self._restore_state(checkpoint, scope)
        else:
            self.add_lasting(checkpoint.lasting)
        self._progress = progress and replace(progress, ended=not goes_on)
        if not checkpoint.messages:
            return
        from orchestrator._model.history import History  # only now, as it loads pydantic-ai

        self.history = History(self.id, checkpoint.messages)
        if cut_short and cut_short.by_model:
            work = await self._checkpointer.stored_children(cut_short.node)
            report = feedback.interruption(work[cut_short.reported :], keeps_state)
            if keeps_state and checkpoint.variables:
                report = "\n".join([report, *feedback.not_restored(checkpoint.variables)])
            self.history.interrupt(report)
            if not goes_on:
                self.history.say(feedback.task_is_over(None))
        if keeps_state and (lost := await self._checkpointer.take_unanswered(checkpoint)):
            self.history.say(feedback.lost_messages(lost))

    async def _restore_state(self, checkpoint: Checkpoint, scope: Scope) -> None:
        if checkpoint.variables or checkpoint.files is not None:
            self._executor.restore(self.spec, checkpoint.variables, checkpoint.files)
        delegator = Delegator(TurnBudgets(), self._sub_agents)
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
