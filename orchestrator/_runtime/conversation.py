"""One agent from its start to its stop: its instance, history, variables and sub-agents."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator._definitions.context import Context
from orchestrator._definitions.errors import InvalidResult, Refusal
from orchestrator._definitions.plan import Plan, Target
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
from orchestrator._runtime.servers import Servers
from orchestrator._runtime.workbench import Snippet, Workbench
from sandbox._host.concurrency import invoke
from sandbox._host.signature import signature_of

if TYPE_CHECKING:
    from orchestrator._runtime.briefing import Briefing
    from orchestrator._runtime.history import History


class Conversation:
    def __init__(
        self, models: Models, servers: Servers, target: Target, standing: Standing
    ) -> None:
        self.id = f"agent_{secrets.token_hex(16)}"
        self.history: History | None = None
        self._models = models
        self._servers = servers
        self._standing = standing
        self._residents: dict[str, Resident] = {}
        self._workbench = Workbench(standing.context)
        self._agent: Any = None
        self.define(target)

    def define(self, target: Target) -> None:
        """Say which agent this is. A notebook does so again between turns, as its cells change."""
        plan, contract = target.site.plan, target.contract
        if type(self._agent) is not plan.agent:
            self._agent = plan.agent() if isinstance(plan.agent, type) else plan.agent
        if plan.replan:
            plan = plan.replan(self._agent)
        plan = plan.narrowed(contract.delegations if contract else True)
        self.plan = plan.alone() if target.alone else plan.narrowed(target.delegations)
        self._contract = contract
        self._returns = (contract and contract.returns) or plan.returns
        self._extra_budgets = target.budgets

    async def turn(self, task: Any, frame: Frame, *, last: bool) -> Any:
        accounts = Accounts([*self.plan.budgets, *self._extra_budgets], f"{self.plan.name}'s calls")
        start = partial(Conversation, self._models, self._servers)
        caller = Caller(start, self._standing, accounts, self._residents)
        try:
            if isinstance(task, Script):
                return await self._evaluate(task, caller, frame)
            return await self._work(task, caller, frame)
        finally:
            frame.note_budgets(accounts.overall)
            if last or self.plan.config.binding_scope != "conversation":
                await self.close()

    async def rest(self) -> None:
        await self._workbench.rest()

    async def close(self) -> None:
        """End its process and its sub-agents. Only its history is left."""
        self._workbench.clear()
        await end_all(self._residents.values())

    async def connected_plan(self) -> Plan:
        return await self._servers.connected(self.plan)

    async def briefing(self) -> "Briefing":
        from orchestrator._runtime.briefing import briefing_for  # late, as it loads pydantic-ai

        return briefing_for(await self.connected_plan(), self._returns)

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
            return checked(await self._call_own("handle", task, frame), self._returns)
        except Refusal as refusal:
            if refusal.reason.error == INVALID and contract and contract.on_invalid == "raise":
                raise InvalidResult(refusal.reason) from None
            raise

    async def _guard(self, code: str, frame: Frame) -> str | None:
        """A guard that raises ends the turn as `failed`, so the code does not run then either."""
        if getattr(self._agent, "guard", None) is None:
            return None
        verdict = await self._call_own("guard", code, frame)
        return None if verdict is None or verdict is True else str(verdict or "it was denied")

    async def _call_own(self, name: str, argument: Any, frame: Frame) -> Any:
        with self._host_code(name, frame) as context:
            method = getattr(self._agent, name)
            signature = signature_of(method, Context)
            arguments = signature.bind(self.plan.name, [argument], {})
            return await invoke(method, *signature.complete(arguments, context))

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
        from orchestrator._runtime.history import History
        from orchestrator._runtime.turn import Turn

        briefing = await self.briefing()
        self.history = self.history or History(self.id)
        self.history.instructions = briefing.instructions

        async def run_snippet(code: str) -> Snippet:
            return await self._run_snippet(Script(code, None), caller, frame)

        turn = Turn(self.plan.config, briefing, backend, self.history, caller, frame, run_snippet)
        return await turn.take(task)

    async def _evaluate(self, script: Script, caller: Caller, frame: Frame) -> Any:
        snippet = await self._run_snippet(script, caller, frame)
        if error := snippet.result.error:
            lost = snippet.result.lost or None
            raise Refusal(Reason(error.kind, feedback.failure(snippet), line=error.line, lost=lost))
        return snippet.value

    async def _run_snippet(self, script: Script, caller: Caller, frame: Frame) -> Snippet:
        self._workbench.equip(await self.connected_plan())
        try:
            return await self._workbench.run(script, self._guard, caller, frame)
        finally:
            if self.plan.config.binding_scope == "iteration":
                self._workbench.clear()
