"""Puts a person's corrections in the place of the arguments that a model chose."""

from collections.abc import Callable
from typing import TypeVar

from orchestrator._core.tree.approvals import packed, request_id
from orchestrator._core.tree.call_records import CallRecords
from orchestrator._core.tree.scope import Scope
from orchestrator._records.errors import CancelCall, ConfigError
from orchestrator._records.reason import Reason
from orchestrator._records.text import as_json
from orchestrator._records.trace import CORRECTED, PREVIEW_LENGTH
from orchestrator._spec.validation.checked_arguments import Values, differences
from sandbox.embedding import in_slices, unpack

T = TypeVar("T")


async def corrected(
    call: T,
    amend: Callable[[T, Values], T],
    show: Callable[[T], Values],
    scope: Scope,
    records: CallRecords,
) -> tuple[T, dict[str, bytes]]:
    """Return an approved call as it is to run, and the changes to its record for `begin_call`.

    `amend` validates the corrections. If it raises, the request stays pending.
    """
    decision, record = (
        scope.host_call.decisions.get(request_id(scope, records)),
        records.get(scope.call_id),
    )
    if not (decision and decision.corrections and record.shown) or record.approved:
        return call, {}
    if not (changes := await in_slices(_changes, record.shown, decision.corrections)):
        return call, {}
    try:
        amended = await in_slices(amend, call, changes)
        shown = await in_slices(show, amended)
        for name in sorted(changes.keys() - shown.keys()):
            raise TypeError(f"it has no argument {name!r}")
    except Exception as error:
        problem = f"the arguments for {scope.node.name} cannot be used"
        if scope.host_call.resumption.is_open:
            raise ConfigError(f"{problem}: {error}") from None
        raise CancelCall(
            Reason.raised("failed", f"A person changed it, and {problem}", error)
        ) from None
    scope.node.details[CORRECTED] = as_json(changes, PREVIEW_LENGTH)
    return amended, {"shown": await packed(lambda: shown)}


def _changes(shown: bytes, corrections: bytes) -> Values:
    """A form may send back all that it showed, in which only the changes need validating."""
    changed = differences(shown, corrections)
    return {name: value for name, value in unpack(corrections).items() if name in changed}
