"""The first tables."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    _create(
        "conversations",
        *_key(id=Text),
        _run(),
        *_required(agent=Text, state=Text, updated=Double),
        *_optional(terms=Text, owner=BigInteger),
        Column("claim", Text, index=True),
    )
    _create("messages", _conversation(), *_key(position=Integer), *_required(message=Text))
    _create(
        "variables", _conversation(), *_required(language=Text, unsaved=Text, snapshot=LargeBinary)
    )
    _create(
        "nodes",
        *_key(id=Text),
        _run(),
        Column("parent", Text, nullable=False, index=True),
        *_required(position=Integer, on_worker=Boolean, claim=Text, status=Text, started=Double),
        *_optional(ended=Double, cost=Double),
        *_required(requests=BigInteger, input_tokens=BigInteger, output_tokens=BigInteger),
        *_required(estimated=Boolean, content=Text),
    )
    _create(
        "spending",
        *_key(ledger=Text, share=Text),
        _run(),
        *_required(calls=BigInteger, tokens=BigInteger, cost=Double, seconds=Double),
    )
    _create("headcounts", *_key(turn=Text), _run(), *_required(started=BigInteger))
    _create(
        "calls",
        *_key(id=Text),
        _run(),
        *_optional(deadline=Double, worker=Text, taken=Double, error=Text),
        *_required(agent=Text, task=Text, takes=Integer),
        *_optional(request=LargeBinary, reply=LargeBinary),
    )
    op.create_index("ix_orchestrator_calls_agent", "orchestrator_calls", ["agent"])
    _create("rate_keys", *_key(key=Text), *_required(longest_window=Double))
    _create("rate_events", *_required(key=Text, at=Double, counter=Text, amount=BigInteger))
    op.create_index("ix_orchestrator_rate_events_key", "orchestrator_rate_events", ["key", "at"])
    _create("running_agents", *_key(key=Text, owner=BigInteger), *_required(agents=BigInteger))


def _create(name: str, *columns: Column[Any]) -> None:
    op.create_table(f"orchestrator_{name}", *columns)


def _key(**kinds: Any) -> list[Column[Any]]:
    return [Column(name, kind, primary_key=True) for name, kind in kinds.items()]


def _required(**kinds: Any) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name, kind in kinds.items()]


def _optional(**kinds: Any) -> list[Column[Any]]:
    return [Column(name, kind) for name, kind in kinds.items()]


def _run() -> Column[str]:
    return Column("run", Text, _cascade(), nullable=False, index=True)


def _conversation() -> Column[str]:
    return Column("conversation", Text, _cascade(), primary_key=True)


def _cascade() -> ForeignKey:
    return ForeignKey("orchestrator_conversations.id", ondelete="CASCADE")
