"""Writes and reads a conversation's checkpoints, and records which run owns it."""

import json
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from sqlalchemy import Row, bindparam, delete, null, select, update

from orchestrator._core.tree.checkpoints import Checkpoint, StoredOptions, TurnProgress
from orchestrator._model.history.compaction_state import Compaction
from orchestrator._records.errors import ConfigError, StoreError
from orchestrator._store import attachments, listing, logs
from orchestrator._store.changes import RowChanges
from orchestrator._store.tables import conversations, messages, variables
from orchestrator._store.transaction import Transaction
from sandbox.embedding import Variables, sendable

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage

_UNKNOWN = ("turns from before the upgrade",)
"""Formats 1 and 2 do not say what a chat has read, so it may have been anything."""
_ADVANCE = update(conversations).where(
    conversations.c.id == bindparam("the_id"), conversations.c.claim == bindparam("the_claim")
)
_RELEASE = (
    update(conversations)
    .where(conversations.c.claim == bindparam("the_claim"))
    .values(owner=null(), claim=null())
)
_REMOVE_MESSAGES = delete(messages).where(
    messages.c.conversation == bindparam("id"), messages.c.position >= bindparam("first")
)
_REMOVE_VARIABLES = delete(variables).where(variables.c.conversation == bindparam("id"))


def find(transaction: Transaction, id: str, *, lock: bool = False) -> Row[Any] | None:
    if not (isinstance(id, str) and id.isascii() and id.isprintable()):
        return None
    query = select(conversations).where(conversations.c.id == id)
    return transaction.execute(query.with_for_update(key_share=True) if lock else query).first()


def missing(transaction: Transaction, ids: Collection[str]) -> set[str]:
    query = select(conversations.c.id).where(conversations.c.id.in_(ids))
    return set(ids).difference(transaction.execute(query).scalars())


class New(NamedTuple):
    id: str
    run: str
    step: Checkpoint
    options: StoredOptions
    claim: str | None


def add(transaction: Transaction, new: Sequence[New]) -> bool:
    """Insert these conversations, apart from any that are there. Say whether none was."""
    rows = [
        {
            "id": id,
            "run": run,
            "agent": step.agent,
            "terms": json.dumps(asdict(options)) if id == run else None,
            "owner": transaction.owner if claim else None,
            "claim": claim,
            **_state(step),
        }
        for id, run, step, options, claim in new
    ]
    added = transaction.add(conversations, rows)
    roots = (each for each in new if each.id == each.run)
    listing.begin(transaction, {r.id: r.options.keywords.get("labels") or {} for r in roots})
    return added == len(rows)


def advance(transaction: Transaction, steps: Sequence[tuple[str, str, Checkpoint]]) -> None:
    """Write conversations' states. It raises `StoreError` if one is not held under its claim."""
    rows = [{"the_id": id, "the_claim": claim, **_state(step)} for id, claim, step in steps]
    if transaction.for_each(_ADVANCE, rows) < len(rows):
        held = select(conversations.c.id, conversations.c.claim)
        found = transaction.execute(held.where(conversations.c.id.in_([s[0] for s in steps])))
        claims = {row.id: row.claim for row in found}
        id = next((id for id, claim, _ in steps if claims.get(id) != claim), steps[0][0])
        raise StoreError(f"{id} has been taken over by another owner, or deleted, so it stops here")


def write_messages(
    changes: RowChanges, id: str, step: Checkpoint, written: Checkpoint | None
) -> None:
    """Note the messages that have changed since `written`."""
    earlier = written.messages if written else []
    if len(step.messages) < len(earlier):  # a pydantic-ai agent may shorten its own history
        changes.remove(_REMOVE_MESSAGES, id=id, first=len(step.messages))
        earlier = earlier[: len(step.messages)]
    # The last message may get more parts, and any may lose its images.
    # Lists compare their items by identity first, so the usual case takes no loop in Python.
    same = max(len(earlier) - 1, 0)
    same = same if step.messages[:same] == earlier[:same] else 0
    pairs = enumerate(zip_longest(step.messages[same:], earlier[same:]), same)
    changes.put(
        messages,
        [
            {"conversation": id, "position": position, "message": _encoded(message)}
            for position, (message, stored) in pairs
            if message is not stored and message != stored
        ],
    )


def write_variables(changes: RowChanges, id: str, step: Checkpoint) -> None:
    if step.variables:
        language, snapshot, unsaved, *_ = step.variables
        row = {"language": language, "snapshot": snapshot, "unsaved": json.dumps(unsaved)}
        changes.put(variables, [row | {"conversation": id}])
    else:
        changes.remove(_REMOVE_VARIABLES, id=id)


def take(
    transaction: Transaction, id: str, agent: str, claim: str, even_if_owned: bool
) -> Checkpoint | Literal["in use"] | None:
    """Become a conversation's owner, and return its last checkpoint. `None` means no such id."""
    if not (row := find(transaction, id, lock=True)):
        return None
    check_agent(row, agent)
    if not even_if_owned and transaction.live_owners([row.owner]):
        return "in use"
    # The previous owner loses all its conversations, and not only this one. Otherwise its claim
    # would stay live, and its unfinished calls would seem to be still running.
    if row.claim not in (None, claim):
        release(transaction, row.claim)
    mine = update(conversations).values(owner=transaction.owner, claim=claim)
    transaction.execute(mine.where(conversations.c.id == id))
    saved = transaction.execute(select(variables).where(variables.c.conversation == id)).first()
    state = json.loads(row.state)
    history = messages_of(transaction, id)
    step = Checkpoint(
        agent,
        id,
        history,
        Variables(saved.language, saved.snapshot, json.loads(saved.unsaved)) if saved else None,
        state["sub_agents"],
        state["progress"] and TurnProgress(**state["progress"]),
        compaction=Compaction.from_json(state["compaction"]) if "compaction" in state else None,
        steering=state.get("steering", ()),
        exposed_by=state.get("exposed_by", _UNKNOWN if id == row.run and state["progress"] else ()),
    )
    return logs.read_into(attachments.read_into(step, transaction, id), transaction, id)


def remove(transaction: Transaction, id: str) -> None:
    transaction.execute(delete(conversations).where(conversations.c.id == id))


def release(transaction: Transaction, *claims: str) -> None:
    transaction.for_each(_RELEASE, [{"the_claim": claim} for claim in claims])


def live_claims(transaction: Transaction, *runs: str) -> set[str]:
    """Return the claims on these runs' conversations whose owners are still alive."""
    query = select(conversations.c.claim, conversations.c.owner).distinct()
    held = transaction.execute(query.where(conversations.c.run.in_(runs))).all()
    live_owners = transaction.live_owners([row.owner for row in held])
    return {row.claim for row in held if row.owner in live_owners}


def has_had_a_turn(transaction: Transaction, id: str) -> bool:
    row = find(transaction, id)
    return bool(row and json.loads(row.state)["progress"])


def check_agent(row: Row[Any], agent: str) -> None:
    if row.agent != agent:
        raise ConfigError(f"{row.id} is a conversation with {row.agent}, not with {agent}")


def message_texts(transaction: Transaction, id: str) -> list[str]:
    query = select(messages.c.message).where(messages.c.conversation == id)
    return list(transaction.execute(query.order_by(messages.c.position)).scalars())


def messages_of(transaction: Transaction, id: str) -> "list[ModelMessage]":
    if not (texts := message_texts(transaction, id)):
        return []
    from pydantic_ai.messages import ModelMessagesTypeAdapter  # imported late: it loads slowly

    try:
        return ModelMessagesTypeAdapter.validate_json(f"[{','.join(texts)}]")
    except ValueError as error:
        raise StoreError(
            f"the messages of {id} cannot be read, perhaps because a newer pydantic-ai wrote them"
        ) from error


def _state(step: Checkpoint) -> dict[str, Any]:
    state: dict[str, Any] = {
        "sub_agents": step.sub_agents,
        "progress": step.progress and vars(step.progress),
        "exposed_by": step.exposed_by,
    }
    state |= {"steering": step.steering} if step.steering else {}
    state |= {"compaction": vars(step.compaction)} if step.compaction else {}
    return {"state": json.dumps(state), "updated": time.time()}


def _encoded(message: "ModelMessage") -> str:
    from pydantic_ai.messages import ModelMessagesTypeAdapter

    [data] = ModelMessagesTypeAdapter.dump_python([message], mode="json")
    return sendable(json.dumps(data, ensure_ascii=False))  # pydantic cannot read a lone surrogate
