from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from orchestrator._definitions.agent import AgentLike
from orchestrator._definitions.config import Config
from orchestrator._definitions.errors import ConfigError, OutcomeError, Refusal
from orchestrator._definitions.events import Event
from orchestrator._definitions.outcome import Ok, Outcome
from orchestrator._definitions.plan import Target
from orchestrator._delegating.caller import combined
from orchestrator._delegating.frame import Frame
from orchestrator._runtime.chat import Chat, conversation_of
from orchestrator._runtime.engine import Engine
from orchestrator._runtime.launch import Launch, Subject, script_for, task_for
from orchestrator._runtime.telemetry import Telemetry
from sandbox._host.concurrency import is_async

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

T = TypeVar("T")
Pair = tuple[Target, Any]


class Orchestrator:
    """Runs agents.

    Under `async with`, everything runs on the caller's event loop. Otherwise it runs on a
    background loop, until `close()` or exit.

    Every way to start an agent takes the same keywords: any field of `Config`, which applies to
    that agent; `context`, for `Context` parameters; `budget` and `rate_limit`, over the whole run;
    and `delegations`, which narrows whom the agent may call.
    """

    def __init__(
        self,
        config: Config | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        tracer_provider: "TracerProvider | None" = None,
        trace_content: bool = False,
    ) -> None:
        """`trace_content` puts prompts, code and results into OpenTelemetry spans."""
        if not isinstance(config, Config | None):
            raise ConfigError(f"config must be a Config(...), not {config!r}")
        if on_event and is_async(on_event):
            raise ConfigError("on_event must be a plain function: have it put events on a queue")
        self._config = config or Config()
        telemetry = Telemetry(tracer_provider, trace_content)
        self._engine = Engine([telemetry, on_event] if on_event else [telemetry])
        self._entered: AbstractAsyncContextManager[None] | None = None

    async def execute(self, agent: Subject, task: Any = None, **options: Any) -> Outcome:
        """Run an agent on a task, or a contract on its arguments."""
        return await self._engine.on_its_loop(partial(self._execute, agent, task, options))

    async def eval(
        self,
        agent: AgentLike,
        code: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Outcome:
        """Run a script with an agent's tools and sub-agents. No model writes it."""
        return await self._engine.on_its_loop(partial(self._eval, agent, code, inputs, options))

    async def start(self, agent: Subject, **options: Any) -> Chat:
        """Begin a conversation. Raises `OutcomeError` if a rate limit refuses it."""
        return await self._engine.on_its_loop(partial(self._start, agent, options))

    async def parallel(self, tasks: Iterable[tuple[Subject, Any]], **options: Any) -> Outcome:
        """Run all the tasks at once. Give their values in order, or the first cancel in order."""

        async def run_all(launch: Launch, pairs: list[Pair], frame: Frame) -> Outcome:
            calls = [(target, task_for(target, task)) for target, task in pairs]
            return combined(await launch.caller.call_all(calls, frame, None))

        return await self._group("parallel", tasks, options, run_all)

    async def pipeline(self, steps: Iterable[tuple[Subject, Any]], **options: Any) -> Outcome:
        """Run the steps in order, until one cancels. A task may be a function of the last value."""

        async def run_each(launch: Launch, pairs: list[Pair], frame: Frame) -> Outcome:
            outcome: Outcome = Ok(None)
            for target, task in pairs:
                task = task_for(target, task(outcome.value) if callable(task) else task)
                if not (outcome := await launch.caller.call(target, task, frame)):
                    break
            return outcome

        return await self._group("pipeline", steps, options, run_each)

    def close(self) -> None:
        """Stop all that is running. `async with` does this by itself."""
        self._engine.close()

    async def __aenter__(self) -> Self:
        entered = self._engine.on_callers_loop()
        await entered.__aenter__()
        self._entered = entered
        return self

    async def __aexit__(self, *exception: Any) -> bool | None:
        assert self._entered
        return await self._entered.__aexit__(*exception)

    async def _start(self, agent: Subject, options: dict[str, Any], *, alone: bool = False) -> Chat:
        launch = Launch(self._engine, self._config, options)
        target = replace(launch.target(agent), alone=alone)
        try:
            resident = await launch.caller.link(target, self._engine.root(launch.gate), None)
        except Refusal as refusal:
            raise OutcomeError(refusal.reason) from None
        return Chat(self._engine, launch, resident)

    async def _execute(self, agent: Subject, task: Any, options: dict[str, Any]) -> Outcome:
        launch = Launch(self._engine, self._config, options, one_call=True)
        target = launch.target(agent)
        return await self._call(launch, target, task_for(target, task))

    async def _eval(
        self, agent: AgentLike, code: str, inputs: Mapping[str, Any] | None, options: dict[str, Any]
    ) -> Outcome:
        launch = Launch(self._engine, self._config, options, one_call=True)
        return await self._call(
            launch, launch.target(agent, scripts_only=True), script_for(code, inputs)
        )

    async def _call(self, launch: Launch, target: Target, task: Any) -> Outcome:
        root = self._engine.root(launch.gate)
        return await self._engine.run(root, partial(launch.caller.call, target, task, root))

    async def _group(
        self,
        name: str,
        entries: Iterable[tuple[Subject, Any]],
        options: dict[str, Any],
        work: Callable[[Launch, list[Pair], Frame], Awaitable[Outcome]],
    ) -> Outcome:
        async def group() -> Outcome:
            launch = Launch(self._engine, self._config, options)
            listed = list(entries)
            if not all(isinstance(entry, tuple | list) and len(entry) == 2 for entry in listed):
                raise ConfigError(f"{name} takes a list of pairs: [(Agent, task), ...]")
            pairs = [(launch.target(agent), task) for agent, task in listed]
            root = self._engine.root(launch.gate)

            async def traced() -> Outcome:
                with root.child("group", name) as frame:
                    outcome = await work(launch, pairs, frame)
                    if not outcome.ok:
                        frame.node.fail(outcome.reason.error, outcome.reason.message)
                return outcome

            return await self._engine.run(root, traced)

        return await self._engine.on_its_loop(group)


def run(
    agent: Subject,
    task: Any = None,
    *,
    config: Config | None = None,
    on_event: Callable[[Event], object] | None = None,
    **options: Any,
) -> Outcome:
    """`Orchestrator.execute`, blocking. It also works where an event loop is already running."""
    orchestrator = Orchestrator(config, on_event=on_event)
    with closing(orchestrator):
        return block_on(orchestrator, partial(orchestrator.execute, agent, task, **options))


# For the front ends, which need a little more than users are promised.


def block_on(orchestrator: Orchestrator, work: Callable[[], Awaitable[T]]) -> T:
    return orchestrator._engine.block_on(work)


async def start_alone(orchestrator: Orchestrator, agent: Subject, **options: Any) -> Chat:
    """`start`, with nothing that leads to another agent or to a person."""
    return await orchestrator._start(agent, options, alone=True)


def redefine(orchestrator: Orchestrator, chat: Chat, agent: Subject, **options: Any) -> None:
    """Go on with a chat's history and variables, as this agent and with these settings."""
    target = Launch(orchestrator._engine, orchestrator._config, options).target(agent)
    conversation_of(chat).define(target)
    chat._resident.target = target
