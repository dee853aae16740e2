from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, closing, contextmanager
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
from orchestrator._runtime.submission import Submission, attach, submit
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
        store: str | None = None,
        temporal: str | None = None,
    ) -> None:
        """`trace_content` puts prompts, code and results into OpenTelemetry spans.

        `store` is the URL of a SQLite or PostgreSQL database, in which every step is saved.
        `temporal` is the `HOST:PORT` through which agents that have a queue reach their workers.
        """
        if not isinstance(config, Config | None):
            raise ConfigError(f"config must be a Config(...), not {config!r}")
        if on_event and is_async(on_event):
            raise ConfigError("on_event must be a plain function: have it put events on a queue")
        self._config = config or Config()
        self._engine = Engine(Telemetry(tracer_provider, trace_content), on_event, store, temporal)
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

    async def resume(self, agent: Subject, id: str, **options: Any) -> Chat:
        """Go on with a conversation from the store. Raises `StoreError` if it has a live owner.

        The keywords that it was started with still hold, unless they are given anew. But `model`,
        `model_settings`, `context` and `isolation` are not stored, and must be.
        """
        return await self._engine.on_its_loop(partial(self._resume, agent, id, options))

    async def submit(
        self, agent: Subject, task: Any = None, *, queue: str, **options: Any
    ) -> Submission:
        """Have a worker run an agent, whatever becomes of this process or of that worker."""

        async def hand_over() -> Submission:
            launch = Launch(self._engine, self._config, options, one_call=True)
            return await submit(self._engine, launch, launch.elsewhere(agent, queue), task)

        return await self._engine.on_its_loop(hand_over)

    async def attach(self, agent: Subject, id: str) -> Submission:
        """The handle of a run that any process has submitted."""

        async def find() -> Submission:
            target = Launch(self._engine, self._config, {}).elsewhere(agent, "any")
            return await attach(self._engine, target, id)

        return await self._engine.on_its_loop(find)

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
        with _raising_refusals():
            return Chat(self._engine, launch, await launch.link(target))

    async def _resume(self, agent: Subject, id: str, options: dict[str, Any]) -> Chat:
        self._engine.check_open()
        if not (store := self._engine.store):
            raise ConfigError('resume needs a store: Orchestrator(store="sqlite:///agents.db")')
        terms = await store.terms_of(id)
        launch = Launch(
            self._engine,
            self._config,
            terms.keywords | options,
            one_call=terms.one_call and "budget" not in options,
            account=terms.account,
        )
        target, usage = launch.target(agent), await store.usage_of(id)
        with _raising_refusals():
            return Chat(self._engine, launch, await launch.link(target, id), usage)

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
        root = launch.root()
        return await self._engine.run(
            root, partial(launch.caller.call, target, task, root), release=True
        )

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
            root = launch.root()

            async def traced() -> Outcome:
                with root.child("group", name) as frame:
                    outcome = await work(launch, pairs, frame)
                    if not outcome.ok:
                        frame.node.fail(outcome.reason.error, outcome.reason.message)
                return outcome

            return await self._engine.run(root, traced, release=True)

        return await self._engine.on_its_loop(group)


@contextmanager
def _raising_refusals() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise OutcomeError(refusal.reason) from None


def run(
    agent: Subject,
    task: Any = None,
    *,
    config: Config | None = None,
    on_event: Callable[[Event], object] | None = None,
    store: str | None = None,
    temporal: str | None = None,
    **options: Any,
) -> Outcome:
    """`Orchestrator.execute`, blocking. It also works where an event loop is already running."""
    orchestrator = Orchestrator(config, on_event=on_event, store=store, temporal=temporal)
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
