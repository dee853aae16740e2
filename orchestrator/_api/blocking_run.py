"""`run`: one task for one agent, from code that is not async."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Unpack

from orchestrator._api.orchestrator import Orchestrator
from orchestrator._core.tree.scope import OnApproval
from orchestrator._records.events import Event
from orchestrator._records.outcome import Cancel, Ok, ResultT
from orchestrator._spec.declarations.agent import AgentOrContract
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.declarations.options import RunOptions
from orchestrator._spec.declarations.tools import ToolHook


def run(
    agent: AgentOrContract[ResultT],
    task: Any = None,
    *,
    config: Config | None = None,
    on_event: Callable[[Event], object] | None = None,
    store: str | None = None,
    temporal: str | None = None,
    max_concurrent_requests: int | Mapping[str, int | None] | None = None,
    on_approval: OnApproval | None = None,
    around_tool_call: ToolHook | None = None,
    deltas: bool = False,
    secrets: Iterable[str] = (),
    inputs: Mapping[str, Any] | None = None,
    **options: Unpack[RunOptions],
) -> Ok[ResultT] | Cancel:
    """Give an agent one task, and block until it answers. It works inside a running loop too.

        outcome = orchestrator.run(Seller, "Quote for 40 bolts.", model="openai:gpt-5.4")
        print(outcome.unwrap())

    Args:
        agent: An agent's class or an instance of it, or a contract such as `Writer.draft`.
        task: Text or plain data. For a contract, a map of its arguments.
        config: Settings for this agent and all its sub-agents.
        on_event: A plain function that is called as each piece of work starts and ends.
        store: The URL of a SQLite or PostgreSQL database, in which every step is saved.
        temporal: The `HOST:PORT` through which agents that have a queue reach their workers.
        max_concurrent_requests: How many model requests may be in flight, as for `Orchestrator`.
        on_approval: Answers each call that needs approval, as for `Orchestrator`.
        around_tool_call: Is called in place of each tool, as for `Orchestrator`.
        deltas: Whether `on_event` also gets text as it is written, as for `Orchestrator`.
        secrets: Texts to hide in what tools return or raise, as for `Orchestrator`.
        inputs: Values that become variables of these names in the agent's sandbox.
        **options: As for `Orchestrator.execute`. See `RunOptions`.

    Returns:
        An `Ok` with the answer, or a `Cancel` with the reason that there is none.

    Raises:
        OrchestratorError: As for `Orchestrator.execute`.
    """
    orc = Orchestrator(
        config,
        on_event=on_event,
        store=store,
        temporal=temporal,
        max_concurrent_requests=max_concurrent_requests,
        on_approval=on_approval,
        around_tool_call=around_tool_call,
        deltas=deltas,
        secrets=secrets,
    )
    with closing(orc):
        return orc._runtime.block_on(partial(orc._execute, agent, task, inputs, options))
