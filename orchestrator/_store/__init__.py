"""Conversations, traces, ledgers and rate counters in a database."""

from orchestrator._records.errors import require_extra

require_extra("store", "A store", "sqlalchemy", "alembic")
