"""The result of running a snippet, and the description of its error."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from sandbox._host.base.errors import SandboxError
from sandbox._host.values.images import Image, Media
from sandbox._wire import bounds
from sandbox._wire.messages import Failure
from sandbox._wire.text import cut

ErrorKind: TypeAlias = Literal[
    "syntax", "refused", "mistake", "runtime", "timeout", "memory", "crashed"
]


@dataclass(frozen=True)
class SnippetError:
    """Describes why a snippet did not finish. It is the `error` of a `Result`, not an exception.

    `str(error)` gives the message, preceded by the line number if that is known.
    """

    kind: ErrorKind
    """What went wrong. After one of the last three kinds, the sandbox's process is replaced.

    - `"syntax"`: The code does not compile.
    - `"refused"`: The code is too long, or uses something that the sandbox does not allow.
    - `"mistake"`: A check found a name or a call that is sure to be wrong, and nothing ran.
    - `"runtime"`: The snippet raised an error and did not catch it.
    - `"timeout"`: The run took longer than its timeout, or used more CPU time than its limit.
    - `"memory"`: The snippet ran out of memory.
    - `"crashed"`: The process died, or was killed for breaking the protocol.
    """
    message: str
    """A description of the error, written for whoever has to correct the snippet."""
    line: int | None = None
    """The line of the snippet at which the error occurred, from 1, or `None` if it is unknown."""

    def __str__(self) -> str:
        return f"line {self.line}: {self.message}" if self.line else self.message


def error_from(failure: Failure) -> SnippetError:
    message = cut(failure.message, 2 * bounds.MESSAGE_LENGTH)
    return SnippetError(failure.kind, message, failure.line)


@dataclass(frozen=True)
class Result:
    """The outcome of running one snippet: its value, what it printed, and its error if it had one.

    result = await box.run("print('hi'); return 1 + 1")
    if result.error is None:
        print(result.value, result.output)
    """

    value: Any = None
    """Lua's `return` value or Python's last expression, as plain data. It is `None` on an error."""
    output: str = ""
    """What the snippet printed, even if it was then killed. Past 1 MB, its middle is left out."""
    error: SnippetError | None = None
    """Why the snippet did not finish, or `None` if it did."""
    lost: list[str] = field(default_factory=list)
    """The names of the variables that could not be restored after the process was killed or died.

    Variables come back by value, functions and classes included. Open files, connections,
    generators, coroutines and whatever holds one do not. The first result after a loss is known
    lists it, which may be the result after the killed run's.
    """
    assigned: list[str] = field(default_factory=list)
    """The names of the variables to which the snippet gave a new value."""
    images: list[Image] = field(default_factory=list)
    """The images that the snippet showed, in order, even if it then failed or was killed."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The bytes of each file that the run made or changed, even if it was then killed.

    The keys are names relative to the working folder, with forward slashes.
    """
    reset: list[str] = field(default_factory=list)
    """The inputs that were too large to save, and went back to their first values after a kill.

    Only the inputs from `Session.add_inputs` are kept in this way, as an agent's are.
    """
    cpu_time: float = field(default=0.0, compare=False, repr=False)
    """The seconds of CPU time that the sandbox's process used during the run, even a killed one.

    The host reads it from the kernel. It leaves out your functions, the setup, and saving or
    restoring variables. It is 0 on systems other than Linux.
    """
    peak_memory: int = field(default=0, compare=False, repr=False)
    """The most bytes that the sandbox's process had resident at any moment of the run.

    That includes the interpreter, and the variables of earlier runs. The host reads it from the
    kernel. It is 0 on systems other than Linux.

    It has shared pages and no untouched ones, so it is not what `Limits.memory` bounds. A run of
    under 1 ms of CPU time may report the previous reading.
    """
    duration: float = field(default=0.0, compare=False, repr=False)
    """The seconds of wall-clock time that the run took, which is what its timeout limits."""
    media: list[Media] = field(default_factory=list)
    """Its `images`, and the documents, recordings and videos that it showed, in order."""
    replaced: bool = field(default=False, compare=False, repr=False)
    """Whether the sandbox's process was killed or replaced, in this run or since the last one.

    The settings of modules are then back to their defaults.
    """
    removed: list[str] = field(default_factory=list, repr=False)
    """The names of the files that the run deleted or renamed away, even if it was then killed."""
    changes: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """For a `Sandbox`, the `Changes` of each writable mount so far, by the mount's name."""


class Replacement(NamedTuple):
    """What a session lost when its guest was replaced."""

    lost: list[str]
    """As in `Result`."""
    reset: list[str]
    """As in `Result`."""


class Suspended(SandboxError):
    """A run has stopped, because every call that its snippet waits for is suspended.

    `Session.continue_run` takes it up again.

    Args:
        calls: The numbers of the suspended calls that the snippet still waits for.
        output: What the snippet has printed since the run began, or was last continued.
        images: The images and other media that it has shown in that time.

    Attributes:
        calls: As it was given.
        output: As it was given.
        images: As it was given.
    """

    def __init__(self, calls: list[int], output: str, images: list[Image]) -> None:
        super().__init__("the snippet is suspended until its run is continued")
        self.calls, self.output, self.images = calls, output, images
