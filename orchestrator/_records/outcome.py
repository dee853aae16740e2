"""What a turn ends with: a value, or the reason that there is none."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, Never, NoReturn

from typing_extensions import TypeVar

from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.errors import OutcomeError, Paused
from orchestrator._records.reason import Reason
from orchestrator._records.trace import NO_USAGE, Node, Usage, media_in, media_to_pass_on
from sandbox import Changes, Image, Media

ResultT = TypeVar("ResultT", covariant=True, default=Any)
"""The type of an agent's result."""

# mypy takes this name to be true, and pyright does not. Only mypy narrows `Ok | Cancel` by
# `if outcome.ok`. For pyright, the attribute that an outcome lacks is `Never` in place of `None`,
# so that `outcome.value` still has the result's type after that test.
MYPY = False


class ChangedFiles(NamedTuple):
    """What a turn did to its working folder, as the fields of `Outcome` that say so."""

    files: dict[str, bytes]
    removed: list[str]
    changes: dict[str, Changes]


@dataclass(frozen=True, kw_only=True)
class Outcome(Generic[ResultT]):
    """How a turn ended. Every outcome is an `Ok`, with a `value`, or a `Cancel`, with a `reason`.

        outcome = await orc.execute(Seller, "Quote for 40 bolts.")
        print(outcome.value if outcome.ok else outcome.reason)

    In a notebook, an outcome is displayed as its trace.
    """

    trace: Node | None = field(default=None, repr=False, compare=False)
    """The tree of all that the turn did."""
    files: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)
    """The files that the agent made or changed in its working folder during the turn, by name."""
    removed: list[str] = field(default_factory=list, repr=False, compare=False)
    """The names of the files that it deleted or renamed away during the turn."""
    changes: dict[str, Changes] = field(default_factory=dict, repr=False, compare=False)
    """For each writable `Mount`, all that has changed in it so far. A pause has none."""

    if TYPE_CHECKING:

        @property
        def ok(self) -> bool: ...
        @property
        def value(self) -> ResultT | Any: ...
        @property
        def reason(self) -> Reason | Any: ...
        def unwrap(self) -> ResultT: ...

    @property
    def usage(self) -> Usage:
        """What this agent and all its descendants spent."""
        return self.trace.usage if self.trace else NO_USAGE

    @property
    def output(self) -> str:
        """What this agent's own snippets printed."""
        return "".join(node.output for node in self.trace.children) if self.trace else ""

    @property
    def images(self) -> list[Image]:
        """The images that this agent's snippets showed, and those that its sub-agents showed."""
        return [each for each in self.media if each.is_image]

    @property
    def media(self) -> list[Media]:
        """Those images, and the documents, recordings and videos that were shown, in order."""
        return media_in(self.trace) if self.trace else []

    @property
    def pending(self) -> list[ApprovalRequest]:
        """The calls that wait for a person, if this is the cancel `awaiting_approval`."""
        return (self.reason and self.reason.pending) or []

    @property
    def conversation(self) -> str | None:
        """The id of the agent's conversation, for `Orchestrator.resume`, if the agent started."""
        id: str | None = self.trace.details.get("conversation") if self.trace else None
        return id

    def _repr_html_(self) -> str | None:
        from orchestrator._display.html import fragment

        return fragment(self.trace) if self.trace else None


@dataclass(frozen=True)
class Ok(Outcome[ResultT]):
    """The outcome of a turn in which the agent gave a value. Its `ok` is true."""

    value: ResultT
    """The agent's answer, as the type that it declares."""
    ok: ClassVar[Literal[True]] = True
    if MYPY:
        reason: ClassVar[None] = None
    else:
        reason: ClassVar[Never] = None

    def unwrap(self) -> ResultT:
        """Return the value."""
        return self.value


@dataclass(frozen=True)
class Cancel(Outcome[Never]):
    """The outcome of a turn in which the agent gave no value. It is falsy, and so is its `ok`."""

    reason: Reason
    """Why there is no value."""
    ok: ClassVar[Literal[False]] = False
    if MYPY:
        value: ClassVar[None] = None
    else:
        value: ClassVar[Never] = None

    def unwrap(self) -> NoReturn:
        """Raise the reason as an `OutcomeError`."""
        raise OutcomeError(self.reason)

    def __bool__(self) -> Literal[False]:
        return False


def media_for_a_model(outcomes: list[Ok | Cancel]) -> list[Media]:
    """List their media, without that of any sub-agent whose exposure has not come up with it."""
    return [each for x in outcomes if x.trace for each in media_to_pass_on(x.trace)]


def combine(outcomes: list[Ok | Cancel]) -> Ok[list[Any]] | Cancel:
    """Return all the values in order, or else the first cancel. Files go under each one's index.

    A pause comes before any other cancel, and lists all that is pending.
    """
    cancels = [outcome for outcome in outcomes if not outcome.ok]
    if pending := [request for outcome in outcomes for request in outcome.pending]:
        cancels = [Cancel(Paused(pending).reason)]
    numbered = list(enumerate(outcomes))
    return replace(
        cancels[0] if cancels else Ok([each.value for each in outcomes]),
        files={f"{n}/{name}": data for n, each in numbered for name, data in each.files.items()},
        removed=[f"{n}/{name}" for n, each in numbered for name in each.removed],
        changes={f"{n}/{name}": c for n, each in numbered for name, c in each.changes.items()},
    )
