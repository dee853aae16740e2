"""Format 3 has the tables of format 2. A release that knows only format 2 would misread their rows.

A snapshot now holds functions and objects too, and a log holds only the last snippets. Each older
conversation is brought over when it first needs its sandbox.

Inputs and files now last with their changes, so the copies of their first values go.
"""

from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    # A row with no data stood for the first value.
    op.execute("""
        UPDATE orchestrator_attachments SET data = (
            SELECT given.data FROM orchestrator_attachments AS given
            WHERE given.conversation = orchestrator_attachments.conversation
            AND given.kind = 'lasting ' || orchestrator_attachments.kind
            AND given.name = orchestrator_attachments.name
        ) WHERE data IS NULL
    """)
    op.execute(
        "DELETE FROM orchestrator_attachments WHERE kind IN ('lasting file', 'lasting folder')"
    )
    op.execute(
        "UPDATE orchestrator_attachments SET data = substr(data, 1, 0) WHERE kind = 'lasting input'"
    )
