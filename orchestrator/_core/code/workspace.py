"""The inputs and files that a conversation has been given, and the files that it has changed."""

from collections.abc import Collection, Mapping

from orchestrator._core.code.executor import CodeExecutor
from orchestrator._limits.tree_limits import cancelling_if_refused
from orchestrator._records.outcome import ChangedFiles
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.reading.attachments import Attachments
from sandbox.embedding import MemoryAccount


class Workspace:
    """Puts attachments in a sandbox, where they outlast its other variables.

    Args:
        executor: Has the sandbox.
        memory: Counts the attachments. It is `None` for a root agent, which has the host's.
    """

    def __init__(self, executor: CodeExecutor, memory: MemoryAccount | None) -> None:
        self.input_names = frozenset[str]()
        self.description = ""
        """What the model has yet to be told about the attachments."""
        self.executor = executor
        self._memory = MemoryAccount(memory)
        self._counted: dict[tuple[str, str], int] = {}
        self._files_before: Mapping[str, bytes | None] = {}
        self._last_compared: object = None
        self._changed_names: list[str] = []

    @property
    def is_empty(self) -> bool:
        return not self.input_names and self.executor.files is None

    def add(self, spec: AgentSpec, attachments: Attachments) -> None:
        self._count(attachments)
        self.executor.attach(spec, attachments)
        self.input_names = self.input_names.union(attachments.inputs)
        self.description = "\n".join(filter(None, [self.description, attachments.description]))

    def take_description(self) -> str:
        description, self.description = self.description, ""
        return description

    def begin_turn(self) -> None:
        self._files_before = self._files_now()

    @property
    def changed_names(self) -> list[str]:
        """The names of the files that the turn has made, changed or removed so far."""
        # A store asks at each call, and the files seldom change in between.
        state = (self._files_before, self.executor.files, self.executor.removed_from_mounts)
        if state != self._last_compared:
            self._last_compared = state
            self._changed_names = _changed_names(self._files_before, self._files_now())
        return self._changed_names

    def restore_changed_names(self, names: Collection[str]) -> None:
        now, changed = self._files_now(), set(names)
        unchanged = {name: data for name, data in now.items() if name not in changed}
        self._files_before = unchanged | dict.fromkeys(changed - now.keys(), b"")

    async def forget_variables(self, *, keep_last_calls: bool) -> None:
        await self.executor.forget_variables(self.input_names, keep_last_calls=keep_last_calls)

    async def end_turn(self, *, with_changes: bool) -> ChangedFiles | None:
        if (files := self.executor.files) is None:
            return None
        before, self._files_before = self._files_before, self._files_now()
        names = _changed_names(before, self._files_before)
        return ChangedFiles(
            {name: files[name] for name in names if name in files},
            sorted(name for name in names if name not in files),
            await self.executor.changes() if with_changes else {},
        )

    def close(self) -> None:
        self.input_names, self.description, self._files_before = frozenset(), "", {}
        self._last_compared = None
        self.executor.clear()
        self._memory.give_back()

    def _files_now(self) -> dict[str, bytes | None]:
        """A file that has been removed from a mount is `None`."""
        return {**dict.fromkeys(self.executor.removed_from_mounts), **(self.executor.files or {})}

    def _count(self, attachments: Attachments) -> None:
        """Count attachments in place of any earlier ones of the same names, or cancel the call."""
        kinds = {"input": attachments.inputs, "file": attachments.files or {}}
        sizes = {(kind, name): len(data) for kind in kinds for name, data in kinds[kind].items()}
        with cancelling_if_refused():
            self._memory.take(sum(size - self._counted.get(key, 0) for key, size in sizes.items()))
        self._counted |= sizes


def _changed_names(
    before: Mapping[str, bytes | None], now: Mapping[str, bytes | None]
) -> list[str]:
    changed = [name for name in now if name not in before or before[name] is not now[name]]
    return changed + [name for name in before.keys() - now if before[name] is not None]
