"""What a guest needs from a language."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, Protocol

from sandbox._guest.saved_dataframes import SavedDataFrames
from sandbox._guest.snapshots import Encode, Encodings
from sandbox._wire.messages import Done, Failure, Interface


class Interpreter(Protocol):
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

    def named_variables(self) -> Set[str] | None:
        """Return the variables that the last run named, including any that it made or deleted.

        It is `None` if the run may have got hold of a variable's data without naming a variable.
        """

    def begin_save(
        self, only: Set[str] | None, room: int, dataframes: SavedDataFrames
    ) -> tuple[list[str], Encode]:
        """Return the variables to save, and the function that encodes them one after another.

        It raises `NoRoom` if finding out which they are takes more encoding than `room` allows.
        """

    def restore(self, encodings: Encodings, load_dataframe: Callable[[str], Any]) -> None: ...

    def equals(self, names: list[str], encodings: Encodings, dataframes: SavedDataFrames) -> bool:
        """Whether the variables of these names, which all hold data, are the encoded ones."""

    def is_pristine(self) -> bool:
        """Whether snippets have left no state outside their variables."""
