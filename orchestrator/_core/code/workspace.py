"""The inputs and files that a conversation has been given, and the files that it has made."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from orchestrator._core.code.executor import CodeExecutor
from orchestrator._limits.tree_limits import cancelling_if_refused
from orchestrator._records.errors import CancelCall
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.reading.attachments import NO_ATTACHMENTS, Attachments
from sandbox.embedding import MemoryAccount


class Workspace:
    """Puts attachments in a sandbox, and puts them back whenever its variables are cleared.

    Args:
        executor: Has the sandbox.
        memory: Counts the attachments. It is `None` for a root agent, which has the host's.
    """

    def __init__(self, executor: CodeExecutor, memory: MemoryAccount | None) -> None:
        self.lasting = NO_ATTACHMENTS
        """What the conversation was started with. Its description is dropped once it is told."""
        self._of_this_turn = NO_ATTACHMENTS
        self._executor = executor
        self._memory = MemoryAccount(memory)
        self._counted: dict[tuple[str, str], int] = {}
        self._files_before: Mapping[str, bytes] = {}
        self._made: dict[str, bytes] = {}

    def add_lasting(self, spec: AgentSpec, attachments: Attachments) -> None:
        self._put(spec, attachments)
        self.lasting |= attachments

    def begin_turn(self, spec: AgentSpec, attachments: Attachments) -> None:
        self._put(spec, attachments)
        self._of_this_turn, self._files_before = attachments, dict(self._executor.files or {})

    def continue_turn(self, attachments: Attachments) -> None:
        """Resume a turn after a pause or a crash. The sandbox has its attachments already."""
        self._of_this_turn = attachments or self._of_this_turn

    @property
    def made_names(self) -> list[str]:
        """The names of the files in the folder that the turn has made or changed so far."""
        files = self._executor.files or {}
        return [name for name, data in files.items() if self._files_before.get(name) is not data]

    def restore_made_names(self, names: Collection[str]) -> None:
        files, made = self._executor.files or {}, set(names)
        self._files_before = {name: data for name, data in files.items() if name not in made}

    def take_description(self) -> str:
        """Return what the model has yet to be told about its attachments."""
        description = (self.lasting | self._of_this_turn).description
        if self.lasting.description:
            self.lasting = replace(self.lasting, description="")
        return description

    def clear(self, spec: AgentSpec, *, keep_last_calls: bool) -> None:
        """Take the sandbox back to holding only the lasting attachments, and those of this turn."""
        self._note_made_files()
        self._executor.clear(keep_last_calls=keep_last_calls)
        if given := self.lasting | self._of_this_turn:
            self._executor.attach(spec, given)
        self._files_before = dict(self._executor.files or {})
        self._memory.give_back()
        self._counted = {}
        with suppress(CancelCall):  # they are held in any case, and fitted before
            self._count(given)

    def end_turn(self) -> dict[str, bytes]:
        """Return the files that the turn made or changed."""
        self._note_made_files()
        self._files_before = dict(self._executor.files or {})
        made, self._made, self._of_this_turn = self._made, {}, NO_ATTACHMENTS
        return made

    def close(self) -> None:
        self.lasting = NO_ATTACHMENTS
        self._executor.clear()
        self._memory.give_back()

    def _note_made_files(self) -> None:
        for name, data in (self._executor.files or {}).items():
            if self._files_before.get(name) is not data:
                self._made[name] = data

    def _put(self, spec: AgentSpec, attachments: Attachments) -> None:
        if attachments:
            self._count(attachments)
            self._executor.attach(spec, attachments)

    def _count(self, attachments: Attachments) -> None:
        """Count attachments in place of any earlier ones of the same names, or cancel the call."""
        kinds = {"input": attachments.inputs, "file": attachments.files or {}}
        sizes = {(kind, name): len(data) for kind in kinds for name, data in kinds[kind].items()}
        with cancelling_if_refused():
            self._memory.take(sum(size - self._counted.get(key, 0) for key, size in sizes.items()))
        self._counted |= sizes
