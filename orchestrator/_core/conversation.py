"""One agent from its start to its stop: its instance, history, variables and sub-agents."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator._core import agent_methods
from orchestrator._core.cancellation import abort_all
from orchestrator._core.checkpoints import Checkpoint, TurnProgress
from orchestrator._core.code_executor import CodeExecutor
from orchestrator._core.delegator import Delegator
from orchestrator._core.mailbox import Mailbox
from orchestrator._core.scope import Scope
from orchestrator._core.workspace import Workspace
from orchestrator._limits.tree_memory import cancelling_if_refused
from orchestrator._limits.turn_budgets import TurnBudgets
from orchestrator._model import feedback
from orchestrator._records.errors import CancelCall, InvalidResult
from orchestrator._records.media import parts_of
from orchestrator._records.reason import Reason
from orchestrator._records.snippet import ExecutedSnippet
from orchestrator._records.text import whole_text
from orchestrator._records.trace import count_children
from orchestrator._spec.agent_spec import AgentSpec, Target
from orchestrator._spec.attachments import AttachedTask, Attachments, attached
from orchestrator._spec.schema import INVALID_RESULT, check_result
from orchestrator._spec.tasks import Script
from sandbox.embedding import in_slices, split_images

# These import pydantic-ai, which takes over a second. An agent that uses no model never loads them.
if TYPE_CHECKING:
    from orchestrator._core.turn import Turn
    from orchestrator._model.history import History
    from orchestrator._model.prompt import Prompt

_BYTES_PER_CHARACTER = 4


class Conversation:
    """An agent that runs in this process."""

    def __init__(
        self, target: Target, id: str, context: Mapping[str, Any], caller: Scope, long_lived: bool
    ) -> None:
        self.id = id
        self.top_id = caller.top_id or id
        self.context = context
        self.long_lived = long_lived
        self.history: History | None = None
        self._runtime = caller.run.runtime
        self._checkpointer = caller.run.checkpointer
        self._instance: Any = None
        self._executor = CodeExecutor()
        self._sub_agents: dict[str, Mailbox] = {}
        self._progress: TurnProgress | None = None
        self.define(target)
        self.memory = caller.memory_for(self.spec)
        """Counts its history directly, and all else through the accounts below this one."""
        self._workspace = Workspace(self._executor, self.memory if caller.depth >= 0 else None)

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
        self._returns = (contract and contract.returns) or spec.returns
        self._budgets = [*spec.budgets, *target.budgets]

    async def open(self, scope: Scope) -> None:
        """A new conversation has nothing to load."""

    def add_lasting(self, attachments: Attachments) -> None:
        self._workspace.add_lasting(self.spec, attachments)

    async def take_turn(self, task: Any, scope: Scope) -> Any:
        """Work on a task: run it as a script, give it to the model, or give it to `handle`."""
        self._checkpointer.record_scope(scope)
        self._checkpointer.record_conversation(self)
        budgets = TurnBudgets(self._budgets, f"{self.spec.name}'s calls", scope.turn_id)
        delegator = Delegator(budgets, self._sub_agents)
        try:
            task = await self._begin_turn(attached(task), budgets, scope)
            if isinstance(task, Script):
                return await self._run_script(task, delegator, scope)
            if self.spec.uses_model:
                turn = await self._turn_for_model(task, delegator, scope)
                return await self._for_caller(await turn.run(), scope)
            return await self._for_caller(await self._call_handle(task, scope), scope)
        except CancelCall as cancel:
            must_raise = self._contract and self._contract.on_invalid == "raise"
            if must_raise and cancel.reason.error == INVALID_RESULT:
                raise InvalidResult(cancel.reason) from None
            raise
        finally:
            scope.show_budgets(budgets.overall)
            scope.files = self._workspace.end_turn()
            await self._end_turn()

    async def park(self) -> None:
        await self._executor.park()

    async def aclose(self) -> None:
        """End its process and its sub-agents. Its history and its last checkpoint remain."""
        self.memory.give_back()
        self._workspace.close()
        await abort_all(self._sub_agents.values())
        self._checkpointer.record_closed(self.id)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(
            self.spec.name,
            self.top_id,
            self.history.messages[:] if self.history else [],
            self._executor.variables,
            {id: each.target.name for id, each in self._sub_agents.items() if not each.stopped},
            self._progress and replace(self._progress),
            None if (files := self._executor.files) is None else dict(files),
            self._workspace.lasting,
        )

    async def connected_spec(self) -> AgentSpec:
        """Return its spec, with the functions of its tool servers filled in."""
        return await self._runtime.tool_servers.connected(self.spec)

    async def prompt(self) -> "Prompt":
        from orchestrator._model.prompt import prompt_for

        return await in_slices(prompt_for, await self.connected_spec(), self._returns)

    async def _begin_turn(self, given: AttachedTask, budgets: TurnBudgets, scope: Scope) -> Any:
        """Return the task to work on. A contract's method makes it from the call's arguments."""
        self._progress, task = TurnProgress(scope.turn_id, scope.id), given.task
        if given.lasting:
            self.add_lasting(given.lasting)
        self._workspace.begin_turn(self.spec, given.attachments)
        if self._contract and not isinstance(task, Script):
            return await agent_methods.call_contract(self._instance, self._contract, task, scope)
        return task

    async def _for_caller(self, answer: Any, scope: Scope) -> Any:
        """The host gets an answer as its declared type, and an agent gets that type's data."""
        if scope.depth == 0 or not self._returns:
            return answer
        try:
            return await in_slices(self._returns.serialize, answer)
        except ValueError as error:
            raise CancelCall(Reason.raised("failed", "The result cannot be sent", error)) from None

    async def _end_turn(self) -> None:
        self._executor.release_value()
        if self.spec.config.binding_scope != "conversation":
            self._workspace.clear(self.spec)
            await abort_all(self._sub_agents.values())
        assert self._progress
        self._progress.ended = True
        self._checkpointer.record_conversation(self)

    async def _save(self, scope: Scope) -> None:
        assert self._progress
        # After a crash, the model is told about whatever is added to the trace from here on.
        self._progress.reported = count_children(scope.node)
        self._checkpointer.record_conversation(self)
        await self._checkpointer.save()

    async def _turn_for_model(self, task: Any, delegator: Delegator, scope: Scope) -> "Turn":
        model = self._runtime.models.model_for(self.spec)
        from orchestrator._core.turn import Turn
        from orchestrator._model.history import History

        prompt = await self.prompt()
        self.history = self.history or History(self.id)
        self.history.instructions = prompt.instructions
        assert self._progress
        if not self._progress.by_model:
            task, images = await in_slices(split_images, task)
            task = task if scope.depth == 0 else await self._counted_text(task)
            if description := self._workspace.take_description():
                self.history.say(description)
            self.history.add_task(task, images if self.spec.config.vision else ())
            self._progress.by_model = True
        return Turn(
            config=self.spec.config,
            prompt=prompt,
            model=model,
            history=self.history,
            delegator=delegator,
            scope=scope,
            progress=self._progress,
            run_snippet=partial(self._run_snippet, delegator=delegator, scope=scope),
            save=partial(self._save, scope),
        )

    async def _counted_text(self, task: Any) -> Any:
        """Write out a task that came from another agent, and count it as part of the history."""
        if await in_slices(parts_of, task):  # only a contract's own method can have added media
            return task
        # JSON can be far longer than its data, so the writing stops once the text cannot fit.
        room = self.memory.room
        text = await in_slices(whole_text, task, room / _BYTES_PER_CHARACTER)
        with cancelling_if_refused():
            self.memory.take(sys.getsizeof(text) if text is not None else int(room) + 1)
        return text

    async def _call_handle(self, task: Any, scope: Scope) -> Any:
        await scope.admit_spending()
        await self._save(scope)
        answer = await agent_methods.call_handle(self._instance, task, scope)
        return await check_result(answer, self._returns, self.spec.config.sandbox_timeout)

    async def _run_script(self, script: Script, delegator: Delegator, scope: Scope) -> Any:
        await self._save(scope)
        snippet = await self._run_snippet(script, delegator, scope)
        if error := snippet.result.error:
            message, lost = feedback.failure(snippet), snippet.result.lost or None
            raise CancelCall(Reason(error.kind, message, line=error.line, lost=lost))
        return snippet.value

    async def _run_snippet(
        self, script: Script, delegator: Delegator, scope: Scope
    ) -> ExecutedSnippet:
        self._executor.configure(await self.connected_spec())
        try:
            return await self._executor.run(script, self._instance, delegator, scope)
        finally:
            if self.spec.config.binding_scope == "iteration":
                self._workspace.clear(self.spec)
