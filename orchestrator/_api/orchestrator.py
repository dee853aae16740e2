"""`Orchestrator`: the ways in which a program starts an agent."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

import anyio

from orchestrator._api import groups
from orchestrator._api.chat import Chat, take_paused_run
from orchestrator._api.plugins import create_runtime, require_store, require_temporal, temporal_of
from orchestrator._api.stream import Stream
from orchestrator._api.submission import Submission
from orchestrator._api.telemetry import Telemetry
from orchestrator._core.code.idle_guests import DEFAULT_MAX_IDLE_MEMORY, checked_idle_memory
from orchestrator._core.conversation.conversation import Conversation
from orchestrator._core.delegation.agent_calls import admit_new_agent, admit_restored_agent
from orchestrator._core.delegation.mailbox import Mailbox
from orchestrator._core.run import Run
from orchestrator._core.runtime import Runtime
from orchestrator._core.tree.cancellation import shielded
from orchestrator._core.tree.listeners import Listener, Listeners
from orchestrator._core.tree.scope import OnApproval
from orchestrator._interop.adapters import ToolsetTarget
from orchestrator._limits.request_slots import checked_bounds
from orchestrator._records.errors import ConfigError, ConversationBusy
from orchestrator._records.events import Event
from orchestrator._records.outcome import Cancel, Ok, ResultT
from orchestrator._records.secrets import Secrets
from orchestrator._records.summary import ConversationSummary
from orchestrator._spec.declarations.agent import AgentLike, AgentOrContract
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.declarations.labels import checked_labels, with_added
from orchestrator._spec.declarations.options import CheckedOptions, RunOptions
from orchestrator._spec.declarations.tools import ToolHook, checked_hook
from orchestrator._spec.reading.agent_spec import AgentSpec, Target
from orchestrator._spec.reading.attachments import with_attachments
from orchestrator._spec.reading.reader import read_root
from orchestrator._spec.reading.tasks import host_attachments, script_for, task_for
from sandbox import SnippetError
from sandbox.embedding import PerProcess

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from pydantic_ai.messages import ModelMessage
    from pydantic_ai.toolsets import AbstractToolset

    from orchestrator._store.store import Store


class Orchestrator:
    """Runs agents.

        async with Orchestrator(Config(model="openai:gpt-5.4")) as orc:
            outcome = await orc.execute(Seller, "Quote for 40 bolts.")
        print(outcome.unwrap())

    Under `async with`, everything runs on your event loop. Otherwise it runs on a background loop,
    until `close()` or the program's exit. After a fork, the child gets connections of its own.

    Args:
        config: Settings for every agent that it runs. An agent's own `config` overrides them.
        on_event: A plain function that is called as each piece of work starts and ends. It runs on
            the event loop, so it must be quick.
        tracer_provider: Where OpenTelemetry spans go, in place of the global provider.
        trace_content: Whether spans hold prompts, code and results.
        store: The URL of a SQLite or PostgreSQL database, in which every step is saved.
        temporal: The `HOST:PORT` through which agents that have a queue reach their workers.
        max_concurrent_requests: How many model requests may be in flight at once, over all its
            runs. The others wait, in a rotation of runs. A map gives a bound to each key: a
            model such as `"openai:gpt-5.4"`, a provider such as `"openai"`, or `"*"` for the rest.
        on_approval: Answers each `ApprovalRequest` in place, so that the tree does not pause. It
            returns `True` to approve, and `False` or a reason to deny. It can be sync or async.
        around_tool_call: An async function of `(call, proceed)` that is called in place of each
            tool, at every depth. `await proceed()` runs the tool, and the snippet gets what the
            function returns.
        deltas: Whether `on_event` gets all the events that a `Stream` has, such as `TextDelta`.
        max_idle_memory: The bytes that the stopped processes of idle and paused sandboxes may hold
            together, or `None` for no bound. Past it, the least recently used are ended, and first
            those that lose nothing by it. Their variables come back from their snapshots.
        secrets: Texts, such as API keys, that become `[secret]` in whatever tools return or raise,
            also when they are percent-encoded.

    Raises:
        ConfigError: An argument is not valid, or needs an extra that is not installed.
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
        max_concurrent_requests: int | Mapping[str, int | None] | None = None,
        on_approval: OnApproval | None = None,
        around_tool_call: ToolHook | None = None,
        deltas: bool = False,
        max_idle_memory: int | None = DEFAULT_MAX_IDLE_MEMORY,
        secrets: Iterable[str] = (),
    ) -> None:
        if not (on_approval is None or callable(on_approval)):
            raise ConfigError(f"on_approval must be a function of the request, not {on_approval!r}")
        hook = checked_hook(around_tool_call)
        if not isinstance(config, Config | None):
            raise ConfigError(f"config must be a Config(...), not {config!r}")
        if any(map(inspect.iscoroutinefunction, (on_event, type(on_event).__call__))):
            raise ConfigError("on_event must be a plain function: have it put events on a queue")
        self._config = config or Config()
        listener = None if on_event is None else Listener(on_event, deltas)
        listeners = Listeners(Telemetry(tracer_provider, trace_content), listener)
        bounds = checked_bounds(max_concurrent_requests)
        idle = checked_idle_memory(max_idle_memory)
        self._runtimes = PerProcess(
            partial(
                create_runtime,
                store,
                temporal,
                listeners,
                bounds,
                on_approval,
                hook,
                idle,
                Secrets(secrets),
            ),
            disown=Runtime.disown,
        )
        self._runtimes.get()  # so that a mistake in an argument is raised now
        self._entered: AbstractAsyncContextManager[None] | None = None

    async def execute(
        self,
        agent: AgentOrContract[ResultT],
        task: Any = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> Ok[ResultT] | Cancel:
        """Give an agent one task, and wait for its answer.

        Args:
            agent: An agent's class or an instance of it, or a contract such as `Writer.draft`.
            task: Text or plain data, or a list of those and pydantic-ai's media types. For a
                contract, a map of its arguments.
            inputs: Values that become variables of these names in the agent's sandbox. The model
                gets a short description of each, and never the data.
            **options: Any setting of `Config`, and `files`, `context`, `budget`, `rate_limit`,
                `labels`, `untrusted` and `delegations`. See `RunOptions`.

        Returns:
            An `Ok` with the answer, or a `Cancel` with the reason that there is none. A timeout, a
            budget that is used up and a model that fails are all cancels.

        Raises:
            ConfigError: There is a mistake in a definition, an option or the task.
            BudgetExceeded: A budget with `on_exceeded="raise"` ran out.
            InvalidResult: A contract with `on_invalid="raise"` got no valid result.
            StoreError: The store cannot be written.
        """
        return await self._runtime.run(partial(self._execute, agent, task, inputs, options))

    def stream(
        self,
        agent: AgentOrContract[ResultT],
        task: Any = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> Stream[ResultT]:
        """Do what `execute` does, and give the events of the whole tree as they happen.

            async with orc.stream(Lead, "go") as stream:
                async for text in stream.text():
                    print(text, end="")

        Args:
            agent: As for `execute`.
            task: As for `execute`.
            inputs: As for `execute`.
            **options: As for `execute`.

        Returns:
            A stream, for `async with`. Leaving that block early cancels the run.
        """
        execute: Callable[..., Awaitable[Ok[ResultT] | Cancel]] = self.execute
        return Stream(execute, agent, task, inputs=inputs, **options)

    async def eval(
        self,
        agent: AgentLike,
        code: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        validate: bool = False,
        **options: Unpack[RunOptions],
    ) -> Ok | Cancel:
        """Run your own script with an agent's tools and sub-agents. The agent needs no model.

        Args:
            agent: Whose tools, sub-agents and settings the script gets.
            code: The script, in the agent's language.
            inputs: Values that are copied into variables of these names before it runs.
            validate: Whether the script's value must fit the agent's `returns`. It then comes as
                that type, or else the outcome is the cancel `invalid_result`.
            **options: As for `execute`.

        Returns:
            The script's value, or its error as a cancel.

        Raises:
            OrchestratorError: As for `execute`.
        """

        async def run_script() -> Ok | Cancel:
            run = self._new_run(options, one_call=True)
            target, root = run.target(agent, scripts_only=True), run.root_scope()
            given = await host_attachments(
                target.spec, inputs, run.options.files, for_a_script=True
            )
            task = with_attachments(script_for(code, validated=validate), given)
            call = partial(run.delegator.call, target, task, root)
            return await run.perform(root, call, ends_run=True)

        return await self._runtime.run(run_script)

    async def check(
        self,
        agent: AgentLike,
        code: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> list[SnippetError]:
        """Find a script's syntax errors, refusals and sure mistakes, without running any of it.

            for mistake in await orc.check(Clerk, script):
                print(mistake.line, mistake.message)

        The agent's `setup` runs, and its tool servers are asked for their tools. Nothing is stored.

        Args:
            agent: As for `eval`.
            code: The script, in the agent's language.
            inputs: As for `eval`. Only their names matter.
            **options: As for `eval`.

        Returns:
            Up to 100 errors in the order of their lines, or an empty list.

        Raises:
            ConfigError: There is a mistake in a definition or an option.
            OutcomeError: The agent's tools cannot be listed, or no sandbox can be started.
        """

        async def check_script() -> list[SnippetError]:
            run = self._new_run(options, one_call=True)
            target, root = run.target(agent, scripts_only=True), run.root_scope()
            script, files = script_for(code), run.options.files
            given = await host_attachments(target.spec, inputs, files, for_a_script=True)
            # It takes no turn, so no store or listener hears of it.
            conversation = run.runtime.create_agent(target, None, root.context, root, False)
            assert isinstance(conversation, Conversation)
            try:
                conversation.attach(given)
                return await conversation.check(script.code)
            finally:
                await shielded(conversation.aclose)

        return await self._runtime.run(check_script)

    async def start(
        self,
        agent: AgentOrContract[ResultT],
        *,
        inputs: Mapping[str, Any] | None = None,
        messages: "Sequence[ModelMessage] | None" = None,
        **options: Unpack[RunOptions],
    ) -> Chat[ResultT]:
        """Begin a conversation.

        `messages` are copied, stored at once and counted towards `max_tree_memory`. Their system
        prompts are not sent. Each result moves to follow its call, a result with no call becomes
        text, and a call with no result gets a note and is not run. An agent with a `handle` takes
        none.

        Args:
            agent: As for `execute`.
            inputs: As for `execute`. They and any `files` last for the chat, with their changes.
            messages: A history to begin from, as pydantic-ai messages, such as another chat's
                `messages`. Variables do not come with it.
            **options: As for `execute`. They hold for every turn, and a `budget` covers them all.

        Returns:
            The chat, which lasts until it is stopped or the orchestrator is closed.

        Raises:
            OutcomeError: A rate limit refused the agent, or its `__init__` raised.
            ConfigError: There is a mistake in a definition or an option.
            StoreError: The store cannot be written.
        """
        start = partial(self._start, agent, options, inputs, messages=messages)
        return await self._runtime.run(start, undo=Chat.stop)

    async def resume(
        self,
        agent: AgentOrContract[ResultT],
        id: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        wait: float = 0,
        **options: Unpack[RunOptions],
    ) -> Chat[ResultT]:
        """Resume a conversation from the store.

        With no store, it finds only a run of this orchestrator's that has paused, as of `execute`.

        Args:
            agent: The agent that the conversation was started with.
            id: The conversation's id, such as `chat.id` or `outcome.conversation`.
            inputs: Further inputs, as for `start`. Those that it had are in the store.
            wait: How many seconds to wait for a conversation that is in use.
            **options: As for `execute`. Those that the conversation was started with still hold,
                unless you give them anew. `model`, `model_settings`, `context`, `isolation`,
                `native_tools` and `history_processor` are not stored, and nor is the `Mount` of a
                folder in `files`, so give those again. `labels` are added to those that it has,
                which cannot change.

        Returns:
            The chat, with the history, variables and sub-agents of its last step.

        Raises:
            ConversationBusy: The conversation is in use, and still is after `wait`.
            StoreError: The store cannot be read.
            ConfigError: There is no store, or it has no conversation of this agent with that id.
            OutcomeError: A rate limit refused the agent, or its `__init__` raised.
        """
        if isinstance(wait, bool) or not (isinstance(wait, int | float) and wait >= 0):
            raise ConfigError(f"wait must be a number of seconds, from 0 up, not {wait!r}")

        async def restore_when_free() -> Chat[ResultT]:
            self._runtime.check_open()
            if isinstance(id, str) and id in self._runtime.paused_runs:
                return take_paused_run(self._runtime, agent, id, inputs, options)
            store, deadline = require_store(self._runtime, "resume"), anyio.current_time() + wait
            while True:
                await store.wait_until_free(id, deadline)
                try:
                    return await restore(store)
                except ConversationBusy:
                    if anyio.current_time() >= deadline:
                        raise

        async def restore(store: "Store") -> Chat[ResultT]:
            stored = await store.options_of(id)
            one_call = stored.one_call and "budget" not in options
            labels = with_added(id, stored.keywords["labels"], options.get("labels"))
            keywords = stored.keywords | options | {"labels": labels}
            run = self._new_run(keywords, one_call, stored.account)
            target, usage = run.target(agent), await store.usage_of(id)
            return Chat(run, await _start_conversation(run, target, inputs, id), usage)

        return await self._runtime.run(restore_when_free, undo=Chat.stop)

    async def conversations(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        state: str | None = None,
        before: ConversationSummary | datetime | float | None = None,
        limit: int = 50,
    ) -> list[ConversationSummary]:
        """List a page of the store's conversations, with the most recently updated first.

            page = await orc.conversations(labels={"tenant": "acme"}, state="paused")
            more = await orc.conversations(labels={"tenant": "acme"}, before=page[-1])

        Args:
            labels: List only those that have all of these labels.
            state: List only those in this state. See `ConversationSummary`.
            before: The last item of the previous page, or a time: a `datetime`, or seconds since
                the epoch. List only those that were updated before it.
            limit: How many to list at most, up to 10,000. A shorter page is the last.

        Returns:
            The conversations of root agents, whether `start`, `execute` or `submit` began them.

        Raises:
            ConfigError: There is no store, or an argument is not valid.
            StoreError: The store cannot be read.
        """
        self._runtime.check_open()
        store = require_store(self._runtime, "conversations")
        read = partial(store.page, checked_labels(labels), state, before, limit)
        return await self._runtime.run(read)

    async def delete(self, id: str) -> None:
        """Erase a conversation, with its messages, variables, files, trace and sub-agents.

        A submitted run that still waits for a worker never runs. What the conversation has spent
        still counts towards its rate limit.

        Args:
            id: The conversation's id.

        Raises:
            ConversationBusy: It is in use. Stop its chat, or cancel its run, first.
            ConfigError: There is no store, or it has no such conversation.
            StoreError: The store cannot be written.
        """

        async def erase() -> None:
            runtime = self._runtime
            runtime.check_open()
            with anyio.CancelScope(shield=True):  # the rows must not go without the rest
                was_queued = await require_store(runtime, "delete").delete(id)
                runtime.kept_sandboxes.end_tree(id)
            if was_queued and (temporal := temporal_of(runtime)):
                await temporal.client.cancel(id, taken=False)

        await self._runtime.run(erase)

    async def submit(
        self,
        agent: AgentOrContract[ResultT],
        task: Any = None,
        *,
        queue: str,
        inputs: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> Submission[ResultT]:
        """Have a worker do what `execute` does. The run outlives this process, and that worker.

        Args:
            agent: As for `execute`. The worker's file must define an agent of the same name.
            task: As for `execute`.
            queue: The queue that the worker serves.
            inputs: As for `execute`.
            **options: As for `execute`. A `model` must be a name, and a `context` plain data.

        Returns:
            A handle with which to wait for the run or to cancel it.

        Raises:
            ConfigError: The orchestrator has no Temporal, or something cannot be sent to a worker.
            OrchestratorError: Temporal or the store cannot be reached.
        """

        async def hand_over() -> Submission[ResultT]:
            run = self._new_run(options, one_call=True)
            target = run.queued_target(agent, queue)
            queues = require_temporal(self._runtime, target.callee.name)
            submitted = await queues.submit(run, target, await _task(run, target, task, inputs))
            return Submission(self._runtime, target, submitted)

        return await self._runtime.run(hand_over, undo=Submission._withdraw)

    async def attach(self, agent: AgentOrContract[ResultT], id: str) -> Submission[ResultT]:
        """Find a run that any process has submitted.

        Args:
            agent: The agent that was submitted.
            id: The `id` of its submission.

        Returns:
            A handle like the one that `submit` gave.

        Raises:
            ConfigError: The orchestrator has no Temporal, or no such run was submitted.
            StoreError: The store cannot be read.
        """

        async def find() -> Submission[ResultT]:
            # Nothing is sent, so the name of the queue does not matter.
            target = self._new_run({}).queued_target(agent, "any")
            queues = require_temporal(self._runtime, target.callee.name)
            return Submission(self._runtime, target, await queues.attach(target, id))

        return await self._runtime.run(find)

    async def parallel(
        self, tasks: Iterable[tuple[AgentOrContract, Any]], **options: Unpack[RunOptions]
    ) -> Ok[list[Any]] | Cancel:
        """Run several agents at once, and wait for them all.

        Args:
            tasks: Pairs of an agent and its task.
            **options: As for `execute`. A `budget` covers all the tasks together, and each agent
                gets any `files`. The files that they make are named `0/NAME`, `1/NAME` and so on.

        Returns:
            The list of their answers in order, or else the first cancel in order.

        Raises:
            OrchestratorError: As for `execute`.
        """
        return await self._runtime.run(
            lambda: groups.perform(self._new_run(options), groups.parallel, tasks)
        )

    async def pipeline(
        self, steps: Iterable[tuple[AgentOrContract, Any]], **options: Unpack[RunOptions]
    ) -> Ok | Cancel:
        """Run several agents one after another, until one gives a cancel.

        Args:
            steps: Pairs of an agent and its task. A task may be a function of the previous answer.
            **options: As for `execute`. A `budget` covers all the steps together. With `files`,
                each agent gets those, as the steps before it have left them.

        Returns:
            The last step's answer, or the cancel.

        Raises:
            OrchestratorError: As for `execute`.
        """
        return await self._runtime.run(
            lambda: groups.perform(self._new_run(options), groups.pipeline, steps)
        )

    def as_toolset(
        self,
        agent: AgentLike,
        *,
        inputs: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> "AbstractToolset[Any]":
        """Give any pydantic-ai agent the tool `run_code`, with this agent's tools and sub-agents.

            assistant = pydantic_ai.Agent("openai:gpt-5.4", toolsets=[orc.as_toolset(Lead)])

        An error or a timeout is a failed tool result, which uses none of pydantic-ai's `retries`.
        Files that a snippet makes are in its `ToolReturnPart`, as `metadata["files"]`. Old images
        stay in that agent's history. The run's `deps` are `context["deps"]`, unless `context` has
        that key. Each snippet has a trace of its own, and a budget's `timeout` is for each snippet.
        An approval with `override_args` denies the call. To use two such toolsets, name each with
        `prefixed`.

        Args:
            agent: Whose tools, sub-agents and settings the snippets get. It needs no model.
            inputs: As for `execute`.
            **options: As for `execute`. A `budget` covers one run of the pydantic-ai agent.

        Returns:
            A toolset. Each run that uses it has a sandbox of its own, whose variables last as
            long as that run.

        Raises:
            ConfigError: There is a mistake in a definition or an option.
        """
        from orchestrator._api.toolset import SandboxToolset  # only now, as it loads pydantic-ai

        start = partial(self._start_for_toolset, agent, inputs)
        return SandboxToolset(self._read_spec(agent, options), options, start)

    def close(self) -> None:
        """Stop all that is running, and close its connections.

        Raises:
            OrchestratorError: It is inside `async with`, which closes it by itself.
        """
        self._runtime.close()

    async def __aenter__(self) -> Self:
        entered = self._runtime.on_callers_loop()
        await entered.__aenter__()
        self._entered = entered
        return self

    async def __aexit__(self, *exception: Any) -> None:
        assert self._entered
        await self._entered.__aexit__(*exception)

    @property
    def _runtime(self) -> Runtime:
        return self._runtimes.get()

    def _new_run(
        self, options: Mapping[str, Any], one_call: bool = False, account: str | None = None
    ) -> Run:
        return Run(self._runtime, self._config, options, one_call=one_call, account=account)

    async def _execute(
        self, agent: AgentOrContract, task: Any, inputs: Any, options: Mapping[str, Any]
    ) -> Ok | Cancel:
        run = self._new_run(options, one_call=True)
        target, root = run.target(agent), run.root_scope()
        call = partial(run.delegator.call, target, await _task(run, target, task, inputs), root)
        return await run.perform(root, call, ends_run=True)

    async def _start(
        self,
        agent: AgentOrContract,
        options: Mapping[str, Any],
        inputs: Any = None,
        *,
        isolated: bool = False,
        messages: Any = None,
    ) -> Chat:
        run = self._new_run(options)
        target = replace(run.target(agent), isolated=isolated)
        return Chat(run, await _start_conversation(run, target, inputs, messages=messages))

    async def _start_for_toolset(
        self, agent: AgentLike, inputs: Any, options: Mapping[str, Any]
    ) -> Chat:
        """Start a chat whose scripts together count as one turn, with a budget as in `execute`."""

        async def start() -> Chat:
            run = self._new_run(options, one_call=True)
            target = ToolsetTarget(**vars(run.target(agent, scripts_only=True)))
            return Chat(run, await _start_conversation(run, target, inputs))

        self._runtime.check_loop()
        return await self._runtime.run(start, undo=Chat.stop)

    def _read_spec(self, agent: AgentLike, options: Mapping[str, Any]) -> AgentSpec:
        """Check an agent and the options for it. Unlike a run, this needs no event loop."""
        checked = CheckedOptions(**options)
        return read_root(agent, self._config, checked.agent_settings(), checked.delegations).spec


async def _task(run: Run, target: Target, task: Any, inputs: Any) -> Any:
    task = task_for(target, task)
    return with_attachments(task, await host_attachments(target.spec, inputs, run.options.files))


async def _start_conversation(
    run: Run, target: Target, inputs: Any, stored_id: str | None = None, messages: Any = None
) -> Mailbox:
    attachments = await host_attachments(target.spec, inputs, run.options.files)
    admit = admit_restored_agent if stored_id else admit_new_agent
    root = run.root_scope()
    return await run.start_conversation(
        target, root, stored_id=stored_id, admit=admit, attachments=attachments, messages=messages
    )
