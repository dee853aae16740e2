"""`Submission`: the handle of a run that a worker has."""

from dataclasses import replace
from typing import TYPE_CHECKING, Generic

from orchestrator._core.runtime import Runtime
from orchestrator._records.errors import CancelCall
from orchestrator._records.outcome import Cancel, Ok, ResultT
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.validation.schema import check_result

if TYPE_CHECKING:
    from orchestrator._temporal.caller.submitted_run import SubmittedRun


class Submission(Generic[ResultT]):
    """A run on a worker, from `Orchestrator.submit` or `attach`.

        submission = await orc.submit(Seller, "Quote for 40 bolts.", queue="sales")
        outcome = await submission.result()

    The run goes on whatever becomes of this handle or of this process.
    """

    def __init__(self, runtime: Runtime, target: Target, run: "SubmittedRun") -> None:
        self._runtime = runtime
        self._returns = target.returns
        self._run = run

    def __repr__(self) -> str:
        return f"<Submission {self.id}>"

    @property
    def id(self) -> str:
        """The run's id, for `Orchestrator.attach` and, once the run has ended, for `resume`."""
        return self._run.id

    async def result(self) -> Ok[ResultT] | Cancel:
        """Wait for the run to end. Giving up on the wait does not cancel the run.

        Returns:
            The agent's answer, or the reason that there is none.

        Raises:
            OrchestratorError: As for `Orchestrator.execute`, and if Temporal cannot be reached.
        """
        self._runtime.check_open()
        outcome = await self._runtime.run(self._run.result)
        if not outcome.ok:
            return outcome
        try:  # the value came as plain data, and the caller expects its declared type
            return replace(outcome, value=await check_result(outcome.value, self._returns, None))
        except CancelCall as cancel:
            return Cancel(
                cancel.reason, trace=outcome.trace, files=outcome.files, removed=outcome.removed
            )

    async def cancel(self) -> None:
        """Stop the run with all its sub-agents, unless it has ended. Its outcome is then `stopped`.

        Raises:
            StoreError: The store cannot be written.
        """
        self._runtime.check_open()
        await self._runtime.run(self._run.cancel)

    async def _withdraw(self) -> None:
        await self._runtime.run(self._run.withdraw)
