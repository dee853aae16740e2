"""Format 2. The tables are those of format 1, and all that format 1 stored is read as it is.

What the tables hold has grown, and a release that knows only format 1 would misread it. A Lua
snapshot keeps a record's null fields, and a run's options and a queued call carry
`max_tree_memory`.
"""

revision = "2"
down_revision = "1"


def upgrade() -> None:
    """Alembic records the new version, which is all that has to change."""
