"""What all the runs of one orchestrator share."""

import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager
from functools import partial
from secrets import token_hex
from typing import Any, NamedTuple, TypeVar

import anyio
from anyio.abc import TaskGroup

from orchestrator._core.code.idle_guests import IdleGuests, KeptSandboxes
from orchestrator._core.conversation.conversation import Conversation
from orchestrator._core.conversation.recovery import RestoredConversation
from orchestrator._core.conversation.services import ConversationServices, ConversationToolsets
from orchestrator._core.delegation.mailbox import Mailbox
from orchestrator._core.requests.model_pool import ModelPool
from orchestrator._core.tools.tool_servers import ToolServers
from orchestrator._core.tree.cancellation import Job, Spawn, abort_all, in_own_task, shielded
from orchestrator._core.tree.listeners import Listeners
from orchestrator._core.tree.protocols import RunningAgent, Storage, TaskQueues
from orchestrator._core.tree.scope import OnApproval, Scope, logger
from orchestrator._limits.rate_queues import RateQueues
from orchestrator._limits.request_slots import RequestSlots
from orchestrator._limits.tree_limits import TurnCounter
from orchestrator._records.errors import CancelCall, OrchestratorError, OutcomeError
from orchestrator._records.secrets import Secrets
from orchestrator._spec.declarations.tools import ToolHook
from orchestrator._spec.reading.agent_spec import Target
from sandbox import SandboxError, SandboxUnavailable
from sandbox.embedding import Runner, call_function, task_group

T = TypeVar("T")


class PlugIns(NamedTuple):
    storage: Storage
    queues: TaskQueues
    conversation_class: Callable[[Target, bool], type[Conversation] | None]
    """Is given an agent and whether it is stored. It gives `None` for an ordinary agent."""
    toolsets: Callable[[Spawn, Mapping[str, Any], str], ConversationToolsets]


class Runtime:
    """Holds the plug-ins, the connections to models and tool servers, and the event loop."""

    def __init__(
        self,
        plug_ins: PlugIns,
        listeners: Listeners,
        request_bounds: Mapping[str, int | None],
        on_approval: OnApproval | None,
        around_tool_call: ToolHook | None,
        max_idle_memory: float,
        secrets: Secrets,
    ) -> None:
        self.secrets = secrets
        self.storage, self.queues, self._adapted_class, toolsets = plug_ins
        self.listeners = listeners
        self.on_approval = on_approval
        self.around_tool_call = around_tool_call
        self.request_slots = RequestSlots(request_bounds)
        self.models = ModelPool(self.request_slots)
        self.rate_queues = RateQueues()
        idle_guests = IdleGuests(max_idle_memory)
        self.kept_sandboxes = KeptSandboxes(idle_guests, self.spawn, self.storage.deleted_among)
        self._services = ConversationServices(
            agents=self,
            models=self.models,
            tool_servers=ToolServers(self.spawn),
            toolsets_for=partial(toolsets, self.spawn),
            hook=around_tool_call,
            idle_guests=idle_guests,
            kept_sandboxes=self.kept_sandboxes,
        )
        self.chats: dict[str, Mailbox] = {}
        self.paused_runs: dict[str, Any] = {}
        """With no store, a `PausedRun` for each run of one call that has paused, by its id."""
        self.host_calls: set[Job] = set()
        """The calls that the host program is waiting for."""
        self._runner = Runner()
        self._callers_tasks: TaskGroup | None = None
        self._callers_thread: threading.Thread | None = None
        self._has_been_used = False
        self._closed = False
        self._inherited = False

    def create_agent(
        self,
        target: Target,
        stored_id: str | None,
        context: Mapping[str, Any],
        caller: Scope,
        long_lived: bool,
    ) -> RunningAgent:
        """Create an agent. Only this method decides whether it runs here or on a queue."""
        id = stored_id or new_agent_id()
        if target.callee.placement:
            return self.queues.create_agent(target, id, context, caller, long_lived)
        ordinary = RestoredConversation if stored_id else Conversation
        kind = self._adapted_class(target, bool(stored_id)) or ordinary
        return kind(self._services, target, id, context, caller, long_lived)

    def begin_tree(self, root: RunningAgent, turn_id: str) -> TurnCounter:
        self.queues.check(root.spec)
        return self.queues.turn_counter(turn_id, root.id)

    @asynccontextmanager
    async def on_callers_loop(self) -> AsyncIterator[None]:
        """Run everything on the current event loop during this block, and close at its end."""
        if self._has_been_used:
            raise OrchestratorError("`async with` needs a new Orchestrator: this one has been used")
        self._has_been_used = self._runner.on_callers_loop = True
        self._callers_thread = threading.current_thread()
        try:
            async with task_group() as self._callers_tasks:
                try:
                    # A server that cannot be used is found out now, before anything is paid for.
                    await self.storage.open()
                    await self.queues.open()
                    yield
                finally:
                    await shielded(self._shut_down)
        finally:
            self._callers_tasks, self._runner.on_callers_loop = None, False

    async def run(
        self, work: Callable[[], Awaitable[T]], undo: Callable[[T], Awaitable[None]] | None = None
    ) -> T:
        """Run `work` on this runtime's event loop, from any loop and under any cancellation.

        The caller can be cancelled just as the work succeeds. It then never gets the result, so
        `undo` is given the result, on the caller's loop, to release whatever that holds.

        Users never see a `CancelCall`, so here and in `block_on` it becomes an `OutcomeError`.
        """
        self.check_process()
        self._has_been_used = True
        results: list[T] = []

        async def keep_result() -> None:
            results.append(await work())

        try:
            await in_own_task(partial(self._runner.run, keep_result))
        except CancelCall as cancel:
            raise OutcomeError(cancel.reason) from None
        except SandboxUnavailable as error:
            raise OrchestratorError(str(error)) from None
        except BaseException:
            if undo and results:
                await shielded(partial(undo, results[0]))
            raise
        return results[0]

    def block_on(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the background loop, and block until it ends."""
        if self._runner.on_callers_loop:
            raise OrchestratorError("this orchestrator is inside `async with`: use `await` there")
        self._has_been_used = True
        try:
            return self._runner.block_on(work)
        except CancelCall as cancel:
            raise OutcomeError(cancel.reason) from None
        except SandboxError as error:
            raise OrchestratorError(str(error)) from None

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Start a task that the runtime owns, and that may outlive the current one.

        If it fails, that is logged, and the runtime's other work goes on.
        """

        async def contained() -> None:
            try:
                await call_function(work, [], {})
            except Exception:
                logger.exception("a background task failed; other work goes on")

        (self._callers_tasks or self._runner).start_soon(contained)

    def check_open(self) -> None:
        if self._closed:
            raise OrchestratorError("this orchestrator is closed: make a new one")

    def check_loop(self) -> None:
        """Raise if this is inside `async with` on an event loop other than the current one."""
        if self._runner.on_callers_loop and self._callers_thread is not threading.current_thread():
            raise OrchestratorError(
                "this orchestrator is inside `async with` on another event loop: await the run on "
                "that loop, or use an orchestrator without `async with`, which serves any loop"
            )

    def disown(self) -> None:
        """Note that this is a forked copy, whose connections and tasks belong to the parent."""
        self._inherited = True

    def check_process(self) -> None:
        if self._inherited:
            raise OrchestratorError(
                "this was started before the process forked, so it belongs to the parent process: "
                "start another one here, or use `resume` or `attach`"
            )

    def close(self) -> None:
        if not self._closed:
            self.block_on(self._shut_down)

    async def _shut_down(self) -> None:
        if self._inherited:
            return
        self._closed = True
        self.storage.freeze()
        await abort_all([*self.host_calls, *self.chats.values()])
        self.kept_sandboxes.close()
        self.rate_queues.close()  # a conversation that still waits to start is in neither list
        with anyio.CancelScope(shield=True):
            await self._services.tool_servers.close()
            await self.models.close()
            await self.storage.close()


def new_agent_id() -> str:
    return f"agent_{token_hex(16)}"
