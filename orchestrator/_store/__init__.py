"""The plug-in that keeps conversations, traces, ledgers and rate counters in a database.

Its tables, their migrations and the reading and writing of each belong here.
"""

from orchestrator._records.errors import require_extra

require_extra("store", "A store", "sqlalchemy", "alembic")
