"""Format 3 adds an index of runs by label and state, and running totals for rate limits.

A snapshot now holds functions and objects too, and a log holds only the last snippets. Each older
conversation is brought over when it first needs its sandbox.

Inputs and files now last with their changes, so the copies of their first values go.
"""

import json
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Double, ForeignKey, Row, Text, text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    _drop_first_values()
    _list_runs()
    _total_rate_events()


def _drop_first_values() -> None:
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


def _list_runs() -> None:
    op.drop_index("ix_orchestrator_nodes_parent", "orchestrator_nodes")
    op.create_index("ix_orchestrator_nodes_parent", "orchestrator_nodes", ["parent", "started"])
    run = ForeignKey("orchestrator_conversations.id", ondelete="CASCADE")
    listing = op.create_table(
        "orchestrator_listing",
        Column("run", Text, run, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("value", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("updated", Double, nullable=False),
    )
    # A turn's content may be large, so it is read only where the state depends on it.
    runs = text("""
        SELECT run.id, run.updated, turn.status, submitted.error,
            CASE WHEN turn.status <> 'ok' OR submitted.id IS NOT NULL THEN turn.content END
                AS content,
            submitted.id IS NOT NULL AS was_submitted,
            submitted.reply IS NULL AS waits,
            pending.conversation IS NOT NULL AS has_pending
        FROM orchestrator_conversations AS run
        LEFT JOIN orchestrator_nodes AS turn ON turn.id = (
            SELECT id FROM orchestrator_nodes WHERE parent = run.id ORDER BY started DESC LIMIT 1
        )
        LEFT JOIN orchestrator_calls AS submitted ON submitted.id = run.id
        LEFT JOIN orchestrator_call_records AS pending
            ON pending.conversation = run.id AND pending.call = 'pending'
        WHERE run.id = run.run
    """)
    rows = [
        {"run": row.id, "name": "", "value": "", "state": _state(row), "updated": row.updated}
        for row in op.get_bind().execute(runs)
    ]
    op.bulk_insert(listing, rows)
    for name, more in {"label": [], "state": ["state"]}.items():
        columns = ["name", "value", *more, "updated", "run"]
        op.create_index(f"ix_orchestrator_listing_{name}", "orchestrator_listing", columns)


def _state(run: Row[Any]) -> str:
    turn = json.loads(run.content) if run.content else {}
    state: str
    if run.was_submitted and (not turn or "worker" in turn["details"]):
        state = "queued" if run.waits else run.error or "ok"
    elif run.status == "running":
        state = "interrupted"
    else:
        state = turn.get("error") or run.status or "no turn"
        state = "paused" if run.has_pending and state != "interrupted" else state
    return "paused" if state == "awaiting_approval" else state


def _total_rate_events() -> None:
    table = "orchestrator_rate_events"
    op.add_column(table, Column("total", BigInteger, nullable=False, server_default="0"))
    # The rows have no key by which to update them, so they are copied. Every total is above 0.
    op.execute("""
        INSERT INTO orchestrator_rate_events (key, at, counter, amount, total)
        SELECT key, at, counter, amount,
            sum(amount) OVER (PARTITION BY key, counter ORDER BY at ROWS UNBOUNDED PRECEDING)
        FROM orchestrator_rate_events
    """)
    op.execute("DELETE FROM orchestrator_rate_events WHERE total = 0")
    op.create_index(f"ix_{table}_at", table, ["key", "counter", "at", "total"])
    op.create_index(f"ix_{table}_total", table, ["key", "counter", "total"])
