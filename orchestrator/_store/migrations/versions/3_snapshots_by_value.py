"""Format 3 has the tables of format 2. A release that knows only format 2 would misread their rows.

A snapshot now holds functions and objects too, and a log holds only the last snippets. Each older
conversation is brought over when it first needs its sandbox.
"""

revision = "3"
down_revision = "2"


def upgrade() -> None:
    pass
