"""One agent from its start to its stop: its instance, history, variables and sub-agents."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator._definitions.context import Context
from orchestrator._definitions.errors import InvalidResult, Refusal
from orchestrator._definitions.plan import Target
from orchestrator._definitions.reason import Reason
from orchestrator._delegating.accounts import Accounts
from orchestrator._delegating.caller import Caller
from orchestrator._delegating.frame import Frame
from orchestrator._delegating.jobs import end_all
from orchestrator._delegating.protocols import Script, Standing
from orchestrator._delegating.resident import Resident
from orchestrator._runtime import feedback
from orchestrator._runtime.models import Models
from orchestrator._runtime.results import INVALID, checked
from orchestrator._runtime.workbench import Snippet, Workbench
from sandbox._host.concurrency import invoke
from sandbox._host.signature import signature_of

if TYPE_CHECKING:
    from orchestrator._runtime.history import History


class Conversation:
    def __init__(self, models: Models, target: Target, standing: Standing) -> None:
        plan, contract = target.site.plan, target.contract
        self._agent: Any = plan.agent() if isinstance(plan.agent, type) else plan.agent
        if plan.replan:
            plan = plan.replan(self._agent)
        self.id = f"agent_{secrets.token_hex(16)}"
        self.plan = plan.narrowed(contract.delegations if contract else True).narrowed(
            target.delegations
        )
        self.history: History | None = None
        self._models = models
        self._standing = standing
        self._contract = contract
        self._returns = (contract and contract.returns) or plan.returns
        self._extra_budgets = target.budgets
        self._residents: dict[str, Resident] = {}
        self._workbench: Workbench | None = None

    async def turn(self, task: Any, frame: Frame, *, last: bool) -> Any:
        accounts = Accounts([*self.plan.budgets, *self._extra_budgets], f"{self.plan.name}'s calls")
        start = partial(Conversation, self._models)
        caller = Caller(start, self._standing, accounts, self._residents)
        try:
            if isinstance(task, Script):
                return await self._evaluate(task, caller, frame)
            return await self._work(task, caller, frame)
        finally:
            if last or self.plan.config.binding_scope != "conversation":
                await self.close()

    async def rest(self) -> None:
        if self._workbench:
            await self._workbench.session.park()

    async def close(self) -> None:
        """End its process and its sub-agents. Only its history is left."""
        if self._workbench:
            self._workbench.session.reset()
        await end_all(self._residents.values())

    async def _work(self, task: Any, caller: Caller, frame: Frame) -> Any:
        contract = self._contract
        if contract:
            with self._host_code(contract.name, frame) as context:
                args, kwargs = contract.inputs.signature.complete(task, context)
                task = await invoke(contract.method, [self._agent, *args], kwargs)
        try:
            if self.plan.uses_model:
                return await self._ask_model(task, caller, frame)
            await frame.admit_spending()
            with self._host_code("handle", frame) as context:
                signature = signature_of(self._agent.handle, Context)
                arguments = signature.bind(self.plan.name, [task], {})
                value = await invoke(self._agent.handle, *signature.complete(arguments, context))
            return checked(value, self._returns)
        except Refusal as refusal:
            if refusal.reason.error == INVALID and contract and contract.on_invalid == "raise":
                raise InvalidResult(refusal.reason) from None
            raise

    @contextmanager
    def _host_code(self, method: str, frame: Frame) -> Iterator[Context]:
        try:
            with frame.context(self._standing.context) as context:
                yield context
        except (Exception, SystemExit) as error:
            what = f"{self.plan.name}.{method} failed"
            raise Refusal(Reason.raised("failed", what, error)) from error

    async def _ask_model(self, task: Any, caller: Caller, frame: Frame) -> Any:
        backend = self._models.backend(self.plan)
        # Imported late, as they load pydantic-ai.
        from orchestrator._runtime.briefing import briefing_for
        from orchestrator._runtime.history import History
        from orchestrator._runtime.turn import Turn

        briefing = briefing_for(self.plan, self._returns)
        self.history = self.history or History(self.id, briefing.instructions)
        run_snippet = partial(self._run_snippet, inputs=None, caller=caller, frame=frame)
        turn = Turn(self.plan.config, briefing, backend, self.history, caller, frame, run_snippet)
        return await turn.take(task)

    async def _evaluate(self, script: Script, caller: Caller, frame: Frame) -> Any:
        snippet = await self._run_snippet(script.code, script.inputs, caller, frame)
        if error := snippet.result.error:
            lost = snippet.result.lost or None
            raise Refusal(Reason(error.kind, feedback.failure(snippet), line=error.line, lost=lost))
        return snippet.value

    async def _run_snippet(
        self, code: str, inputs: Mapping[str, Any] | None, caller: Caller, frame: Frame
    ) -> Snippet:
        self._workbench = self._workbench or Workbench(self.plan, self._standing.context)
        try:
            return await self._workbench.run(code, inputs, caller, frame)
        finally:
            if self.plan.config.binding_scope == "iteration":
                self._workbench.session.reset()
