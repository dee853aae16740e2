"""What an agent has to remember about its calls that are under way, so that none is made twice.

The sandbox's log has each call that has been answered. A record covers a call until then.

A call's id is `ACTION-NUMBER`, where an action is one snippet or one batch of a model's own calls.
A call to several agents, such as a `gather`, has a part `ACTION-NUMBER.INDEX` for each of them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack
from typing import Any, NamedTuple, TypeAlias

import anyio

from orchestrator._core.tree.checkpoints import CallRecord, FinishedPart
from orchestrator._core.tree.protocols import RunningAgent
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.validation.checked_arguments import CheckedArguments
from sandbox.embedding import MemoryAccount, MemoryRefused, in_slices, size_of

NO_RECORD = CallRecord()
OnChange: TypeAlias = Callable[[str, CallRecord | None], None]


class PausedAgent(NamedTuple):
    """An agent that takes only one turn, and has paused in the middle of it."""

    agent: RunningAgent
    target: Target
    release: Callable[[], None]


class CallRecords:
    def __init__(
        self, on_change: OnChange = lambda id, record: None, memory: MemoryAccount | None = None
    ) -> None:
        self.paused_agents: dict[str, PausedAgent] = {}
        self.checked: dict[str, tuple[object, CheckedArguments]] = {}
        """The tool and the arguments of each call that waits for a person. They are not stored."""
        self._on_change = on_change
        self._memory = memory
        self._by_call: dict[str, dict[str, CallRecord]] = defaultdict(dict)
        self._accounts: dict[str, MemoryAccount] = {}
        self._busy: dict[str, str] = {}
        """Maps the id of each agent that is in the middle of a turn to that turn's call."""

    def get(self, id: str) -> CallRecord:
        parts = self._by_call.get(_call_of(id)) if self._by_call else None
        return parts.get(id, NO_RECORD) if parts else NO_RECORD

    def update(self, id: str, **changes: Any) -> None:
        """Change a record. The host's own calls have an empty id, and get no record."""
        if id:
            self._put(id, record := CallRecord(**vars(self.get(id)) | changes))
            self._on_change(id, record)

    async def finish(self, part: str, name: str, arguments: Any, result: Any) -> None:
        """Record a part's result. Its arguments are left out if there is no room for them."""
        try:
            self.memory_for(part).take(await in_slices(size_of, arguments))
        except MemoryRefused:
            arguments = None
        self.update(part, finished=FinishedPart(name, arguments, result))

    def restore(self, records: dict[str, CallRecord]) -> None:
        for id, record in records.items():
            self._put(id, record)

    def memory_for(self, id: str) -> MemoryAccount:
        """Return the account that counts a call's finished parts, until the call is forgotten."""
        if (call := _call_of(id)) not in self._accounts:
            self._accounts[call] = MemoryAccount(self._memory)
        return self._accounts[call]

    def is_busy(self, agent_id: str, but_for: str = "") -> bool:
        """Say whether a long-lived agent has yet to finish its turn on another call."""
        return self._busy.get(agent_id, but_for) != but_for

    def finished_parts(self, but_of: str = "") -> list[FinishedPart]:
        """List the finished parts of calls that were never answered, except for one action's."""
        records = (
            record
            for call, parts in self._by_call.items()
            if _action_of(call) != but_of
            for _, record in sorted(parts.items(), key=lambda part: (len(part[0]), part[0]))
        )
        return [record.finished for record in records if record.finished]

    def forget(self, call: str) -> None:
        """Forget a call that has been answered, with its parts."""
        for id in list(self._by_call.get(call, ())):
            self._remove(id)
        if account := self._accounts.pop(call, None):
            account.give_back()

    async def give_up(self, but: Collection[str] = ()) -> None:
        """Give up every unfinished call but these, and close its agent. Finished parts are kept."""
        for call, parts in list(self._by_call.items()):
            for id in [id for id, each in parts.items() if call not in but and not each.finished]:
                self._remove(id)
        await self.close_paused_agents(but)

    def leave_sandboxes(self) -> None:
        for paused in self.paused_agents.values():
            paused.agent.leave_sandboxes()

    async def close_paused_agents(self, but: Collection[str] = ()) -> None:
        if not self.paused_agents:
            return
        with anyio.CancelScope(shield=True):
            async with AsyncExitStack() as closing:
                for id in [id for id in self.paused_agents if _call_of(id) not in but]:
                    agent, _, release = self.paused_agents.pop(id)
                    closing.callback(release)
                    closing.push_async_callback(agent.aclose)

    def forget_actions(self, matching: Callable[[str], bool]) -> None:
        for call in [
            call for call in (*self._by_call, *self._accounts) if matching(_action_of(call))
        ]:
            self.forget(call)

    def drop(self, id: str) -> None:
        """Forget a call, or a part, that was cancelled."""
        if self.get(id) is not NO_RECORD:
            self._remove(id)

    def release_memory(self) -> None:
        for account in self._accounts.values():
            account.give_back()

    def _put(self, id: str, record: CallRecord) -> None:
        self._by_call[_call_of(id)][id] = record
        if record.agent and not record.ended:
            self._busy[record.agent] = id
        elif self._busy.get(record.agent) == id:
            del self._busy[record.agent]

    def _remove(self, id: str) -> None:
        self.checked.pop(id, None)
        parts = self._by_call[_call_of(id)]
        if self._busy.get(agent := parts.pop(id).agent) == id:
            del self._busy[agent]
        if not parts:
            del self._by_call[_call_of(id)]
        self._on_change(id, None)


def _call_of(id: str) -> str:
    return id.partition(".")[0]


def _action_of(id: str) -> str:
    return id.partition("-")[0]
