"""Format 2 adds a table for inputs and files. All that format 1 stored is read as it is.

What the other tables hold has grown too, and a release that knows only format 1 would misread it.
Snapshots keep a Lua record's null fields and DataFrames, nodes keep images, and options and queued
calls have more fields.
"""

from alembic import op
from sqlalchemy import Column, ForeignKey, LargeBinary, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    owner = ForeignKey("orchestrator_conversations.id", ondelete="CASCADE")
    op.create_table(
        "orchestrator_attachments",
        Column("conversation", Text, owner, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("kind", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("data", LargeBinary),
    )
