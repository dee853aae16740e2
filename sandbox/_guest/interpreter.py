"""What a guest needs from a language."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol

from sandbox._guest.snapshots import Contents, PieceReader, PieceWriter
from sandbox._wire.messages import Done, Failure, Interface


class Interpreter(Protocol):
    REHEARSAL: tuple[bytes, bytes]
    """Snippets that take the usual paths, and together leave nothing behind."""

    def after_fork(self) -> None: ...

    def reseed(self, seed: bytes) -> None:
        """Seed the random generators, except for those that a snippet has seeded itself."""

    def declare(self, interface: Interface) -> None: ...

    def limit_imports(self, allowed: Sequence[str] | None) -> None:
        """Refuse the imports that `allowed` would have refused. `None` lifts that limit."""

    def set_up(self, code: bytes, modules: Mapping[str, bytes]) -> Failure | None:
        """Make the host's modules available, and run its setup, or raise `MemoryError`."""

    def check(self, code: bytes) -> list[Failure]: ...

    def call(self, name: str, arguments: memoryview, inputs: memoryview, number: int) -> Done:
        """Call a function in place of a snippet. In all else, this is like `run`."""

    def run(self, code: bytes, inputs: memoryview, number: int) -> Done:
        """Run a snippet, or raise `MemoryError`. None of its code may run after this returns.

        Release `inputs` once they are decoded, which frees the memory of the host's message.
        """

    def save(self, pieces: PieceWriter, *, in_reply: bool) -> Contents:
        """Save every variable by value. One that cannot be saved, or finds no room, is lost.

        With `in_reply` a run's reply is waiting, and there is little room. It then raises `NoRoom`
        at the first thing that does not fit, or that could take long.
        """

    def restore(self, index: Any, pieces: PieceReader, *, data_only: bool) -> list[str]:
        """Set the variables that were saved, after the setup. Return those that are not exact.

        With `data_only` it loads nothing that could run as code, and the rest is lost.
        """

    def stopping_at(
        self, names: Collection[str], stop: Callable[[str], NoReturn]
    ) -> AbstractContextManager[None]:
        """During the block, call `stop` if one of these variables is read before it is set."""

    def restore_format_2(
        self, encodings: list[bytes], read_part: Callable[[str], bytes]
    ) -> list[str] | None:
        """Set the variables of a snapshot in format 1 or 2. Return any that are lost."""

    def equals_format_2(
        self, encodings: list[bytes], read_part: Callable[[str], bytes], left_out: Collection[str]
    ) -> bool:
        """Say whether the variables, apart from some, are those of a snapshot in format 2."""
