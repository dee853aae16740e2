"""Format 2 adds tables for inputs and files, sandboxes' logs, calls under way and their events.

All that format 1 stored is read as it is. Its conversations have no log.

What the other tables hold has grown too, and a release that knows only format 1 would misread it.
Snapshots keep a Lua record's null fields and DataFrames, nodes keep images, and options and queued
calls have more fields.
"""

from alembic import op
from sqlalchemy import Column, ForeignKey, Integer, LargeBinary, Text

revision = "2"
down_revision = "1"


def _conversation() -> Column[str]:
    owner = ForeignKey("orchestrator_conversations.id", ondelete="CASCADE")
    return Column("conversation", Text, owner, primary_key=True)


def upgrade() -> None:
    op.create_table(
        "orchestrator_attachments",
        _conversation(),
        Column("key", Text, primary_key=True),
        Column("kind", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("data", LargeBinary),
    )
    op.create_table(
        "orchestrator_log",
        _conversation(),
        Column("position", Integer, primary_key=True),
        Column("entry", LargeBinary, nullable=False),
    )
    op.create_table(
        "orchestrator_call_records",
        _conversation(),
        Column("call", Text, primary_key=True),
        Column("record", LargeBinary, nullable=False),
    )
    call = ForeignKey("orchestrator_calls.id", ondelete="CASCADE")
    op.create_table(
        "orchestrator_events",
        Column("call", Text, call, primary_key=True),
        Column("take", Integer, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("batch", LargeBinary, nullable=False),
    )
