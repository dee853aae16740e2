"""One agent from its start to its stop: its instance, history, variables and sub-agents."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator._definitions.errors import InvalidResult, Refusal, StoreError
from orchestrator._definitions.placement import needs_temporal
from orchestrator._definitions.plan import Plan, Target
from orchestrator._definitions.reason import Reason
from orchestrator._definitions.saved import Progress, SavedStep
from orchestrator._definitions.trace import INTERRUPTED, count
from orchestrator._delegating.accounts import Accounts
from orchestrator._delegating.caller import Caller
from orchestrator._delegating.frame import Frame, logger
from orchestrator._delegating.jobs import end_all
from orchestrator._delegating.protocols import Callee, Script, Standing
from orchestrator._delegating.resident import Resident
from orchestrator._runtime import feedback
from orchestrator._runtime.own_code import OwnCode
from orchestrator._runtime.results import INVALID, checked
from orchestrator._runtime.services import Services
from orchestrator._runtime.workbench import Snippet, Workbench

if TYPE_CHECKING:
    from orchestrator._runtime.briefing import Briefing
    from orchestrator._runtime.history import History

_NOT_REPEATED = Reason(
    INTERRUPTED,
    "The agent's worker died, or fell silent, while the agent was at work. It was not run again, "
    "since it may already have had effects.",
)


def start(services: Services, target: Target, standing: Standing, id: str) -> Callee:
    if not target.site.placement:
        return Conversation(services, target, standing, id)
    if not (services.temporal and services.journal):
        raise needs_temporal(target.site.name)
    from orchestrator._remote.agent import RemoteAgent

    return RemoteAgent(services.temporal, services.journal, target, standing, id)


class Conversation:
    def __init__(self, services: Services, target: Target, standing: Standing, id: str) -> None:
        self.id = id
        self.history: History | None = None
        self._services = services
        self._journal = services.journal
        self._standing = replace(standing, top=standing.top or id)
        self._residents: dict[str, Resident] = {}
        self._workbench = Workbench(standing.context)
        self._own = OwnCode(None, standing.context)
        self._progress: Progress | None = None
        """Of the latest turn to have reached a step."""
        self._resumable = True
        self.define(target)

    def define(self, target: Target) -> None:
        """Say which agent this is. A notebook does so again between turns, as its cells change."""
        plan, contract = target.site.plan, target.contract
        if type(self._own.agent) is not plan.agent:
            agent = plan.agent() if isinstance(plan.agent, type) else plan.agent
            self._own = OwnCode(agent, self._standing.context)
        if plan.replan:
            plan = plan.replan(self._own.agent)
        plan = plan.narrowed(contract.delegations if contract else True)
        self.plan = plan.alone() if target.alone else plan.narrowed(target.delegations)
        self._contract = contract
        self._returns = (contract and contract.returns) or plan.returns
        self._extra_budgets = target.budgets

    async def turn(self, task: Any, frame: Frame, *, last: bool) -> Any:
        if self._is_top and not self._services.temporal:
            self.plan.check_local()
        self._resumable = self._is_top or not last
        frame.top = self._standing.top
        frame.note()
        self.keep()
        budgets = [*self.plan.budgets, *self._extra_budgets]
        caller = self._caller(Accounts(budgets, f"{self.plan.name}'s calls", frame.key))
        earlier = self._progress if self._progress and self._progress.key == frame.key else None
        progress = replace(earlier, node=frame.id) if earlier else Progress(frame.key, frame.id)
        try:
            if isinstance(task, Script):
                await self._save(progress, frame)
                return await self._evaluate(task, caller, frame)
            return await self._work(task, caller, frame, progress, moved=bool(earlier))
        finally:
            frame.note_budgets(caller.accounts.overall)
            if self.plan.config.binding_scope != "conversation":
                await self._clear()
            self._progress = replace(progress, ended=True)
            self.keep()
            if last:
                await self._end()

    async def rest(self) -> None:
        await self._workbench.rest()

    async def close(self) -> None:
        """End its process and its sub-agents. Its history is left, and all that a store has."""
        await self._end()
        if self._journal and self._is_top:
            try:
                await self._journal.save()
            except StoreError as error:  # nobody is waiting, and each turn has had its own error
                logger.warning("%s", error)
            await self._journal.release()

    def keep(self) -> None:
        """Have the next save write the conversation as it is now."""
        if self._journal:
            step = SavedStep(
                self.plan.name,
                self._standing.top,
                self.history.messages[:] if self.history else [],
                self._workbench.variables if self._resumable else None,
                {id: r.target.name for id, r in self._residents.items() if not r.retired},
                self._progress,
            )
            self._journal.keep(self.id, step)

    async def restore(self, frame: Frame) -> None:
        assert self._journal
        # A sub-agent goes with its starter, and a call with whichever worker Temporal gave it to.
        by_force = self._standing.depth > 0 or bool(frame.run.call)
        if step := await self._journal.claim(self.id, self.plan.name, by_force=by_force):
            try:
                await self._take_up(step, frame)
            except BaseException:
                await self._end()
                raise
            self.keep()

    async def connected_plan(self) -> Plan:
        return await self._services.servers.connected(self.plan)

    async def briefing(self) -> "Briefing":
        from orchestrator._runtime.briefing import briefing_for  # late, as it loads pydantic-ai

        return briefing_for(await self.connected_plan(), self._returns)

    @property
    def _is_top(self) -> bool:
        return self._standing.top == self.id

    def _caller(self, accounts: Accounts) -> Caller:
        return Caller(partial(start, self._services), self._standing, accounts, self._residents)

    async def _save(self, progress: Progress, frame: Frame) -> None:
        if self._journal:
            self._progress = replace(progress, reported=count(frame.node))
            self.keep()
            await self._journal.save()

    async def _take_up(self, step: SavedStep, frame: Frame) -> None:
        assert self._journal
        progress = step.progress
        cut_short = progress if progress and not progress.ended else None
        goes_on = bool(cut_short and cut_short.key == frame.run.call)
        # A turn that is over takes with it what lasts only a turn, however it came to be over.
        keeps_state = not cut_short or goes_on or self.plan.config.binding_scope == "conversation"
        if keeps_state:
            await self._revive(step, frame)
        self._progress = progress and replace(progress, ended=not goes_on)
        if not step.messages:
            return
        from orchestrator._runtime.history import History  # late, as it loads pydantic-ai

        self.history = History(self.id, step.messages)
        if cut_short and cut_short.by_model:
            turn = await self._journal.trace(cut_short.node)
            report = feedback.interruption(turn.children[cut_short.reported :], keeps_state)
            self.history.interrupt(report, for_good=not goes_on)
        if keeps_state and (lost := await self._journal.lost_messages(step)):
            self.history.say(feedback.lost_messages(lost))

    async def _revive(self, step: SavedStep, frame: Frame) -> None:
        if step.variables:
            self._workbench.restore(await self.connected_plan(), step.variables)
        caller, idle = self._caller(Accounts([], "", "")), self.plan.config.sub_agent_idle_timeout
        targets = {target.name: target for target in self._targets() if target.site.open}
        for id, name in step.sub_agents.items():
            if name in targets:
                await caller.link(targets[name], frame, idle, id)
            else:
                logger.warning("%s no longer lists %s, so %s is stopped", self.plan.name, name, id)

    def _targets(self) -> list[Target]:
        return [*map(Target, self.plan.sites.values()), *self.plan.targets().values()]

    async def _clear(self) -> None:
        self._workbench.clear()
        await end_all(self._residents.values())

    async def _end(self) -> None:
        await self._clear()
        if self._journal and not self._is_top:
            self._journal.forget(self.id)

    async def _work(
        self, task: Any, caller: Caller, frame: Frame, progress: Progress, *, moved: bool
    ) -> Any:
        contract = self._contract
        if moved:
            if progress.ended or not progress.by_model:
                raise Refusal(_NOT_REPEATED)
            await frame.refresh(caller.accounts.shared(self._targets()))
        elif contract:
            task = await self._own.word(contract, task, frame)
        try:
            if self.plan.uses_model:
                return await self._ask_model(task, caller, frame, progress)
            await frame.admit_spending()
            await self._save(progress, frame)
            return checked(await self._own.handle(task, frame), self._returns)
        except Refusal as refusal:
            if refusal.reason.error == INVALID and contract and contract.on_invalid == "raise":
                raise InvalidResult(refusal.reason) from None
            raise

    async def _ask_model(self, task: Any, caller: Caller, frame: Frame, progress: Progress) -> Any:
        backend = self._services.models.backend(self.plan)
        # Imported late, as they load pydantic-ai.
        from orchestrator._runtime.history import History
        from orchestrator._runtime.turn import Turn

        briefing = await self.briefing()
        history = self.history = self.history or History(self.id)
        history.instructions = briefing.instructions
        if not progress.by_model:
            history.say(task)
            progress.by_model = True

        async def run_snippet(code: str) -> Snippet:
            return await self._run_snippet(Script(code, None), caller, frame)

        save, config = partial(self._save, progress, frame), self.plan.config
        turn = Turn(config, briefing, backend, history, caller, frame, progress, run_snippet, save)
        return await turn.take()

    async def _evaluate(self, script: Script, caller: Caller, frame: Frame) -> Any:
        snippet = await self._run_snippet(script, caller, frame)
        if error := snippet.result.error:
            lost = snippet.result.lost or None
            raise Refusal(Reason(error.kind, feedback.failure(snippet), line=error.line, lost=lost))
        return snippet.value

    async def _run_snippet(self, script: Script, caller: Caller, frame: Frame) -> Snippet:
        self._workbench.equip(await self.connected_plan())
        try:
            return await self._workbench.run(script, self._own.guard, caller, frame)
        finally:
            if self.plan.config.binding_scope == "iteration":
                self._workbench.clear()
