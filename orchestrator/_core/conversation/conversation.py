"""One agent from its start to its stop: its instance, history, variables and sub-agents."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from orchestrator._core.code.executor import CodeExecutor, preload_imports
from orchestrator._core.code.workspace import Workspace
from orchestrator._core.conversation import agent_methods
from orchestrator._core.conversation.services import ConversationServices, ConversationToolsets
from orchestrator._core.conversation.turn_state import SNIPPET, TurnState
from orchestrator._core.delegation.agent_calls import NOT_REPEATED
from orchestrator._core.delegation.delegator import Delegator
from orchestrator._core.delegation.mailbox import Mailbox
from orchestrator._core.tree.call_records import CallRecords
from orchestrator._core.tree.cancellation import abort_all
from orchestrator._core.tree.checkpoints import Checkpoint, TurnProgress
from orchestrator._core.tree.exposure import Exposure
from orchestrator._core.tree.scope import Scope
from orchestrator._limits.tree_limits import cancelling_if_refused
from orchestrator._limits.turn_budgets import TurnBudgets
from orchestrator._model.prompts import feedback
from orchestrator._records.errors import (
    CancelCall,
    ConfigError,
    InvalidResult,
    OrchestratorError,
    Paused,
)
from orchestrator._records.outcome import ChangedFiles
from orchestrator._records.reason import Reason
from orchestrator._records.snippet import ExecutedSnippet, with_earlier_parts
from orchestrator._records.text import parts_of, whole_text, with_bytes_as_text, with_line
from orchestrator._spec.reading.agent_spec import AgentSpec, Target
from orchestrator._spec.reading.attachments import AttachedTask, Attachments, attached
from orchestrator._spec.reading.tasks import ContinueTurn, ScriptTask, Steering
from orchestrator._spec.validation.schema import INVALID_RESULT, check_result
from sandbox import Media, SnippetError
from sandbox.embedding import in_slices, split_images

# These import pydantic-ai, which takes over a second. An agent that uses no model never loads them.
if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage
    from pydantic_ai.models import ModelRequestParameters

    from orchestrator._core.conversation.turn import Turn
    from orchestrator._model.history.history import History
    from orchestrator._model.prompts.prompt import Prompt

_BYTES_PER_CHARACTER = 4


class Conversation:
    """An agent that runs in this process."""

    def __init__(
        self,
        services: ConversationServices,
        target: Target,
        id: str,
        context: Mapping[str, Any],
        caller: Scope,
        long_lived: bool,
    ) -> None:
        self.id = id
        self.top_id = caller.top_id or id
        self.context = context
        self.long_lived = long_lived
        self.history: History | None = None
        self._services = services
        self._checkpointer = caller.run.checkpointer
        self._instance: Any = None
        self._is_root = caller.depth < 0
        self._mounts = caller.run.mounts
        self._workspace: Workspace | None = None
        self._toolsets: ConversationToolsets | None = None
        self._sub_agents: dict[str, Mailbox] = {}
        self.turn: TurnState | None = None
        """Its latest turn, which may have ended."""
        self.steering: list[str] = []
        """The user's messages that its model is to get before its next request."""
        self.exposure = Exposure(on_change=self._on_exposure)
        self.is_paused = False
        self._has_left_sandboxes = False
        self.define(target)
        self.memory = caller.memory_for(self.spec)
        """Counts its history directly, and all else through the accounts below this one."""
        self._records = CallRecords(partial(self._checkpointer.record_call, id), self.memory)

    @property
    def workspace(self) -> Workspace:
        """Its sandbox, with its inputs and files. It is made only when something needs it."""
        if not self._workspace:
            services, is_root = self._services, self._is_root
            executor = CodeExecutor(services.idle_guests, services.hook, is_root=is_root)
            self._workspace = Workspace(executor, None if is_root else self.memory)
        return self._workspace

    def define(self, target: Target) -> None:
        """Say which agent this is. A notebook does so again between turns, as its cells change."""
        spec, contract = target.spec, target.contract
        if type(self._instance) is not spec.agent:
            self._instance = spec.agent() if isinstance(spec.agent, type) else spec.agent
        if spec.read_instance:
            spec = spec.read_instance(self._instance)
        # Whom it may call can be narrowed twice: by the contract, and by the host's keywords.
        if contract:
            spec = spec.narrowed(contract.delegations)
        self.spec = spec.isolated() if target.isolated else spec.narrowed(target.delegations)
        self._contract = contract
        self.returns = (contract and contract.returns) or spec.returns
        self._budgets = [*spec.budgets, *target.budgets]

    async def open(self, scope: Scope) -> None:
        """A new conversation has nothing to load."""

    async def begin_from(self, messages: Any) -> None:
        """Take on a history that the host gave, before the first turn."""
        from orchestrator._model.history.given_history import history_from

        spec = self.spec
        if not spec.uses_model:
            raise ConfigError(f"{spec.name} has `handle` and no model, so it cannot take messages")
        needs_tools = spec.config.language or self.returns or spec.contract_targets()
        has_tools = spec.config.protocol == "tools" and bool(needs_tools)
        if history := await in_slices(history_from, messages, self.id, has_tools):
            with cancelling_if_refused():
                self.memory.take(history.uncounted_bytes)
            self.history, history.uncounted_bytes = history, 0

    def attach(self, attachments: Attachments) -> None:
        self.exposure.add(attachments.exposed_by)
        if attachments.has_data:
            self.workspace.add(self.spec, attachments)
        if self._is_root:
            self._mounts |= attachments.mounts

    async def take_turn(self, task: Any, scope: Scope) -> Any:
        """Work on a task: run it as a script, give it to the model, or give it to `handle`.

        If its turn has paused or been cut short, the same call resumes it, and any other call
        ends it.
        """
        self._checkpointer.record_scope(scope)
        self._record()
        given = attached(task)
        turn, is_resumed = await self._turn_for(given, scope)
        delegator = Delegator(self._services.agents, turn.budgets, self._sub_agents, self._records)
        resumption = scope.host_call.resumption
        if is_resumed and turn.pending:
            resumption.add(turn)
        else:
            resumption.close()
        try:
            with self._reporting_a_failure_to_resume(turn), resumption.interruptible():
                task = await (self._resume if is_resumed else self._begin)(given, turn, scope)
                if by_model := self.spec.uses_model and not isinstance(task, ScriptTask):
                    model_turn = await self._turn_for_model(task, turn, delegator, scope)
            if isinstance(task, ScriptTask):
                with resumption.guard():
                    return await self._run_script(task, turn, delegator, scope)
            if by_model:
                return await self._for_caller(await model_turn.run(), scope)
            return await self._for_caller(await self._call_handle(task, turn, scope), scope)
        except Paused as paused:
            resumption.pause(turn, paused.pending)
            await self._pause()
            raise
        except CancelCall as cancel:
            must_raise = self._contract and self._contract.on_invalid == "raise"
            if must_raise and cancel.reason.error == INVALID_RESULT:
                raise InvalidResult(cancel.reason) from None
            raise
        finally:
            scope.show_budgets(turn.budgets.overall)
            if not turn.pending:
                resumption.close()
                scope.changed_files = await self._end_turn(turn)

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        for mailbox in self._sub_agents.values():
            mailbox.set_paused(is_paused)

    async def park(self) -> None:
        if self._workspace:
            await self._workspace.executor.park()
        for mailbox in list(self._sub_agents.values()) if self.is_paused else ():
            if not mailbox.busy:
                await mailbox.agent.park()

    def leave_sandboxes(self) -> None:
        self._has_left_sandboxes = True
        self.workspace.executor.leave_sandbox(self._services.kept_sandboxes, self.top_id, self.id)
        self._records.leave_sandboxes()
        for mailbox in self._sub_agents.values():
            if not mailbox.busy:
                mailbox.agent.leave_sandboxes()

    def _end_kept_sandboxes(self) -> None:
        """End the guests that were kept for sub-agents which its turn has not resumed."""
        if self.id == self.top_id and not self._has_left_sandboxes:
            self._services.kept_sandboxes.end_tree(self.id)

    async def aclose(self) -> None:
        """End its process and its sub-agents. Its history and its last checkpoint remain."""
        self._end_kept_sandboxes()
        self.memory.give_back()
        self._records.release_memory()
        if self._workspace:
            self._workspace.close()
        await abort_all(self._sub_agents.values())
        await self._records.close_paused_agents()
        if self._toolsets:
            await self._toolsets.close()
        self._checkpointer.record_closed(self.id)

    @property
    def messages(self) -> "list[ModelMessage]":
        """Its history. After a crash, that has the note which the model gets with a new task."""
        if self.history and self.turn and self.turn.is_waiting and not self.turn.pending:
            told = self.turn.history_if_abandoned(self.history, self._keeps_state)
            return told.dated_as(self.history)
        return self.history.messages[:] if self.history else []

    def checkpoint(self) -> Checkpoint:
        workspace, executor, turn = self.workspace, self.workspace.executor, self.turn
        return Checkpoint(
            self.spec.name,
            self.top_id,
            self.history.messages[:] if self.history else [],
            executor.variables,
            {id: each.target.name for id, each in self._sub_agents.items() if not each.stopped},
            turn.as_recorded(workspace.changed_names) if turn else None,
            executor.files,
            executor.log,
            (turn.pending or turn.undecided) if turn else (),
            compaction=self.history.compaction if self.history else None,
            mounts={name: each.record for name, each in executor.mounts.items()},
            input_names=workspace.input_names,
            description=workspace.description,
            exposed_by=self.exposure.sources,
            steering=self.steering[:],
        )

    async def connected_spec(self) -> AgentSpec:
        """Return its spec, with the functions of its tool servers and toolsets filled in."""
        if not (self.spec.tools or self._toolsets):
            return self.spec
        self._toolsets = self._toolsets or self._services.toolsets_for(self.context, self.id)
        spec = await self._services.tool_servers.connected(self.spec)
        return await self._toolsets.filled_in(spec)

    async def check(self, code: str) -> list[SnippetError]:
        return await self.workspace.executor.check(await self.connected_spec(), code)

    async def prompt(self) -> "Prompt":
        from orchestrator._model.prompts.prompt import prompt_for

        spec = await self.connected_spec()
        return await prompt_for(spec, self.returns, spec.config.max_tree_agents)

    def _record(self) -> None:
        self._checkpointer.record_conversation(self)

    def _on_exposure(self) -> None:
        if self.turn:
            self.turn.show_exposure()
        self._record()

    def _state_for(self, progress: TurnProgress) -> TurnState:
        budgets = TurnBudgets(self._budgets, f"{self.spec.name}'s calls", progress.key)
        return TurnState(progress, budgets, self._records, self._record)

    async def _turn_for(self, given: AttachedTask, scope: Scope) -> tuple[TurnState, bool]:
        """Return the turn that answers a call, and whether that had already begun."""
        earlier = self.turn
        is_same = earlier is not None and earlier.progress.key == scope.turn_id
        if isinstance(given.task, ContinueTurn) and not (
            earlier and is_same and earlier.is_waiting
        ):
            raise OrchestratorError("that turn is over: another message reached the chat first")
        self.set_paused(False)
        if earlier and is_same:
            return earlier, True
        if earlier and earlier.is_waiting:
            await self._abandon(earlier)
        progress = TurnProgress(scope.turn_id, scope.id, has_log=True, task=scope.node.input)
        self.turn = self._state_for(progress)
        return self.turn, False

    async def _begin(self, given: AttachedTask, turn: TurnState, scope: Scope) -> Any:
        """Return the task to work on. A contract's method makes it from the call's arguments."""
        turn.run_at(scope)
        if given.lasting and self.workspace.is_empty:  # a second copy would undo changes
            self.attach(given.lasting)
        self.attach(given.attachments)
        if self._workspace:
            self._workspace.begin_turn()
        if self._contract and not isinstance(given.task, ScriptTask | Steering):
            contract = self._contract
            return await agent_methods.call_contract(self._instance, contract, given.task, scope)
        return given.task

    async def _resume(self, given: AttachedTask, turn: TurnState, scope: Scope) -> Any:
        """Return the script that is to resume. A model needs no task, as its history has that."""
        if not turn.can_resume:
            raise CancelCall(NOT_REPEATED)
        turn.run_at(scope)
        return (
            None if turn.progress.by_model else ScriptTask(self.workspace.executor.unfinished_code)
        )

    @contextmanager
    def _reporting_a_failure_to_resume(self, turn: TurnState) -> Iterator[None]:
        """Getting ready runs the user's code, and may end the turn before its step has resumed."""
        history = self.history if turn.is_waiting and turn.progress.by_model else None
        try:
            yield
        except BaseException as error:
            if history and not (turn.pending or isinstance(error, Paused)):
                turn.report_early_end(error, history, self._keeps_state)
            raise

    @property
    def _keeps_state(self) -> bool:
        return self.spec.config.binding_scope == "conversation"

    async def _pause(self) -> None:
        self.set_paused(True)
        self._record()
        for mailbox in list(self._sub_agents.values()):
            await mailbox.drain()  # the casts that are under way run to their ends
        await self.park()

    async def _abandon(self, turn: TurnState) -> None:
        """End a turn that had paused or been cut short, as if its snippet had been killed."""
        self.history = self.history and turn.history_if_abandoned(self.history, self._keeps_state)
        self._checkpointer.record_reported(turn.lost_messages)
        await self._end_turn(turn)

    async def _for_caller(self, answer: Any, scope: Scope) -> Any:
        """The host gets an answer as its declared type, and an agent gets that type's data."""
        if scope.depth == 0 or not self.returns:
            return answer
        try:
            return await in_slices(self.returns.serialize, answer)
        except ValueError as error:
            raise CancelCall(Reason.raised("failed", "The result cannot be sent", error)) from None

    async def _end_turn(self, turn: TurnState) -> ChangedFiles | None:
        if turn.progress.action:  # it had paused or been cut short, and has not resumed
            with anyio.CancelScope(shield=True):
                await self.workspace.executor.abandon_run()
                old = turn.progress.earlier_sub_agents
                await abort_all([each for id, each in self._sub_agents.items() if id not in old])
                await turn.end_action()
        self._end_kept_sandboxes()
        # Whoever is told of the calls of a snippet that was cut short may want their results.
        keep_last_calls, files = turn.is_waiting or turn.script_was_killed, None
        if workspace := self._workspace:
            workspace.executor.release_value()
            if not self._keeps_state:
                if not (self.long_lived or (self._is_root and self._checkpointer.is_durable)):
                    workspace.input_names = frozenset()  # no turn follows that could use them
                await workspace.forget_variables(keep_last_calls=keep_last_calls)
            files = await workspace.end_turn(with_changes=self._is_root)
        if not self._keeps_state:
            self._records.forget_actions(lambda action: not keep_last_calls)
            await abort_all(self._sub_agents.values())
        turn.end()
        self._record()
        return files

    async def _save(self, turn: TurnState) -> None:
        turn.begin_step(self._sub_agents)
        self._record()
        await self._checkpointer.save()

    async def _turn_for_model(
        self, task: Any, turn: TurnState, delegator: Delegator, scope: Scope
    ) -> "Turn":
        model = self._services.models.model_for(self.spec)
        if self.spec.config.allow_imports or self.spec.config.dataframes:  # these load slowly
            preload_imports(self.spec.config)
        from orchestrator._core.conversation.turn import Turn
        from orchestrator._model.history.history import History
        from orchestrator._model.prompts.prompt import prompt_for

        spec = await self.connected_spec()
        has_servers = any(tool.server for tool in spec.tools)
        history = self.history = self.history or History(self.id)
        added = await agent_methods.call_instructions(self._instance, scope)

        async def describe_replacement() -> str:
            if not self._workspace:
                return ""
            return await self._workspace.executor.describe_replacement(spec, self.memory)

        async def current_prompt() -> tuple["Prompt", "ModelRequestParameters"]:
            now = await self._services.tool_servers.connected(spec) if has_servers else spec
            prompt = await prompt_for(now, self.returns, scope.agent.max_tree_agents)
            history.instruct("\n\n".join(filter(None, [prompt.instructions, added])))
            return prompt, prompt.parameters_for(added, cache=model.client.caches_only_if_asked)

        prompt, parameters = await current_prompt()
        if not turn.progress.by_model:
            is_steered = isinstance(task, Steering)
            task, shown = await self._readable("" if is_steered else task, scope)
            if notice := await describe_replacement():
                self.history.say(notice)  # before the task, which is then the last thing said
            task = self.steering.pop() if is_steered else task
            while self.steering:
                self.history.say(self.steering.pop(0))
            description = self._workspace.take_description() if self._workspace else ""
            self.history.add_task(task, shown, description)
            turn.progress.by_model = True
        return Turn(
            config=self.spec.config,
            prompt=prompt,
            parameters=parameters,
            current_prompt=current_prompt if has_servers else None,
            model=model,
            history=self.history,
            delegator=delegator,
            scope=scope,
            state=turn,
            run_snippet=partial(self._run_snippet, turn=turn, delegator=delegator, scope=scope),
            describe_replacement=describe_replacement,
            steering=self.steering,
            save=partial(self._save, turn),
            check_answer=agent_methods.result_check_of(self._instance, scope),
        )

    async def _readable(self, task: Any, scope: Scope) -> tuple[Any, list[Media]]:
        """Return a task as a model is to read it, and the media that it is shown with it."""
        try:
            task, media = await in_slices(_text_and_media, task)
        except ValueError as error:
            problem = f"A model cannot read this task, which has {error}. Pass such data as a file."
            raise CancelCall(Reason("failed", problem)) from None
        # Only the host, or a contract's own method, can have added media.
        if scope.depth > 0 and not parts_of(task):
            task = await self._counted_text(task)
        if media and not self.spec.config.vision:
            return with_line(task, "[You cannot see the media that came with this.]"), []
        return task, media

    async def _counted_text(self, task: Any) -> Any:
        """Write out a task that came from another agent, and count it as part of the history."""
        # JSON can be far longer than its data, so the writing stops once the text cannot fit.
        room = self.memory.room
        text = await in_slices(whole_text, task, room / _BYTES_PER_CHARACTER)
        with cancelling_if_refused():
            self.memory.take(sys.getsizeof(text) if text is not None else int(room) + 1)
        return text

    async def _call_handle(self, task: Any, turn: TurnState, scope: Scope) -> Any:
        await scope.admit_spending()
        await self._save(turn)
        answer = await agent_methods.call_handle(self._instance, task, scope)
        answer = await check_result(answer, self.returns, self.spec.config.sandbox_timeout)
        check = agent_methods.result_check_of(self._instance, scope)
        if check and (rejection := await check(answer)):
            raise CancelCall(rejection)
        return answer

    async def _run_script(
        self, script: ScriptTask, turn: TurnState, delegator: Delegator, scope: Scope
    ) -> Any:
        turn.progress.validates_script |= script.validated
        await self._save(turn)
        snippet = await self._run_snippet(script, turn, delegator, scope)
        turn.script_was_killed = snippet.was_killed
        if error := snippet.result.error:
            message, lost = (
                feedback.failure(snippet, bool(self.exposure)),
                snippet.result.lost or None,
            )
            raise CancelCall(Reason(error.kind, message, line=error.line, lost=lost))
        returns = self.returns if turn.progress.validates_script else None
        return await check_result(snippet.value, returns, self.spec.config.sandbox_timeout)

    async def _run_snippet(
        self, script: ScriptTask, turn: TurnState, delegator: Delegator, scope: Scope
    ) -> ExecutedSnippet:
        executor = self.workspace.executor
        with scope.host_call.resumption.interruptible():
            executor.configure(await self.connected_spec())
        guard = agent_methods.guard_of(self._instance)
        earlier = feedback.unfinished_snippet(turn.earlier_work) if turn.progress.action else []
        try:
            async with turn.action(SNIPPET) as action:
                snippet = await executor.run(script, guard, delegator, scope, action)
        finally:
            if self.spec.config.binding_scope == "iteration" and not turn.progress.action:
                await self.workspace.forget_variables(keep_last_calls=True)
        if snippet.ran and turn.progress.by_model:
            result = executor.replacements.for_the_model(snippet.result)
            snippet = snippet if result is snippet.result else replace(snippet, result=result)
        elif snippet.ran:
            executor.replacements.note_script(snippet.result)
        return with_earlier_parts(snippet, earlier) if earlier else snippet


def _text_and_media(task: Any) -> tuple[Any, list[Media]]:
    task, media = split_images(task)
    return with_bytes_as_text(task), media
