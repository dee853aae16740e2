from dataclasses import replace
from typing import TYPE_CHECKING, Any

from orchestrator._definitions.errors import Refusal
from orchestrator._definitions.outcome import Cancel, Outcome
from orchestrator._definitions.plan import Target
from orchestrator._runtime.engine import Engine
from orchestrator._runtime.launch import Launch, task_for
from orchestrator._runtime.results import checked

if TYPE_CHECKING:
    from orchestrator._remote.submitted import Submitted


class Submission:
    """A run on a worker, from `submit` or `attach`. It goes on whatever becomes of this handle."""

    def __init__(self, engine: Engine, target: Target, run: "Submitted") -> None:
        self._engine = engine
        self._returns = (target.contract and target.contract.returns) or target.site.plan.returns
        self._run = run

    def __repr__(self) -> str:
        return f"<Submission {self.id}>"

    @property
    def id(self) -> str:
        return self._run.id

    async def result(self) -> Outcome:
        """Wait for the run to end. Giving up on the wait does not cancel it."""
        self._engine.check_open()
        outcome = await self._engine.on_its_loop(self._run.result)
        if not outcome.ok:
            return outcome
        try:  # it came as plain data
            return replace(outcome, value=checked(outcome.value, self._returns))
        except Refusal as refusal:
            return Cancel(refusal.reason, trace=outcome.trace)

    async def cancel(self) -> None:
        """Stop the run with all its sub-agents, unless it has ended. It then gives `stopped`."""
        self._engine.check_open()
        await self._engine.on_its_loop(self._run.cancel)


async def submit(engine: Engine, launch: Launch, target: Target, task: Any) -> Submission:
    temporal = engine.temporal_for(target.site.name)
    from orchestrator._remote.submitted import Submitted  # needs the extra

    task, context = task_for(target, task), launch.options.context or {}
    run = await Submitted.create(temporal, target, task, launch.terms, context)
    return Submission(engine, target, run)


async def attach(engine: Engine, target: Target, id: str) -> Submission:
    temporal = engine.temporal_for(target.site.name)
    from orchestrator._remote.submitted import Submitted  # needs the extra

    run = await Submitted.find(temporal, target.site.plan.name, id)
    return Submission(engine, target, run)
