"""The current tables. To change them, or what they hold, add a migration.

Except for the rate counters, each row belongs to a run, which is a root agent's conversation, and
is deleted with that run. Text from users and models is stored inside JSON, which can hold any
character. Labels are not, since they have only printable ones.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()


def _required(name: str, kind: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **options)


def _conversation(name: str, **options: Any) -> Column[str]:
    owner = ForeignKey("orchestrator_conversations.id", ondelete="CASCADE")
    return Column(name, Text, owner, nullable=False, **options)


conversations = Table(
    "orchestrator_conversations",
    metadata,
    Column("id", Text, primary_key=True),
    _conversation("run", index=True),
    _required("agent", Text),
    Column("terms", Text),  # JSON: the options that a root agent was started with
    _required("state", Text),  # JSON: its long-lived sub-agents, and its turn's progress
    Column("owner", BigInteger),  # the process that owns it, which may since have died
    Column("claim", Text, index=True),  # only the checkpointer that has this token may write
    _required("updated", Double),
)
listing = Table(
    "orchestrator_listing",
    metadata,
    _conversation("run", primary_key=True),
    Column("name", Text, primary_key=True),  # a label's; see listing.py
    _required("value", Text),
    _required("state", Text),
    _required("updated", Double),
    Index("ix_orchestrator_listing_label", "name", "value", "updated", "run"),
    Index("ix_orchestrator_listing_state", "name", "value", "state", "updated", "run"),
)
messages = Table(
    "orchestrator_messages",
    metadata,
    _conversation("conversation", primary_key=True),
    Column("position", Integer, primary_key=True),
    _required("message", Text),  # JSON, as pydantic-ai writes it
)
variables = Table(
    "orchestrator_variables",
    metadata,
    _conversation("conversation", primary_key=True),
    _required("language", Text),
    _required("snapshot", LargeBinary),
    _required("unsaved", Text),  # JSON: the names that the snapshot lacks
)
attachments = Table(
    "orchestrator_attachments",
    metadata,
    _conversation("conversation", primary_key=True),
    Column("key", Text, primary_key=True),  # a hash of the next two, since a name may be long
    _required("kind", Text),  # see attachments.py
    _required("name", Text),  # JSON
    Column("data", LargeBinary),
)
log = Table(
    "orchestrator_log",
    metadata,
    _conversation("conversation", primary_key=True),
    Column("position", Integer, primary_key=True),
    _required("entry", LargeBinary),  # as the sandbox wrote it
)
call_records = Table(
    "orchestrator_call_records",
    metadata,
    _conversation("conversation", primary_key=True),
    Column("call", Text, primary_key=True),
    _required("record", LargeBinary),  # MessagePack
)
nodes = Table(
    "orchestrator_nodes",
    metadata,
    Column("id", Text, primary_key=True),
    _conversation("run", index=True),
    _required("parent", Text),  # a node's id, or the run's id for a root agent's turn
    _required("position", Integer),
    _required("on_worker", Boolean),  # whether this is a worker's part of its parent's turn
    _required("claim", Text),
    _required("status", Text),
    _required("started", Double),
    Column("ended", Double),
    _required("requests", BigInteger),  # the usage here leaves out the node's children
    _required("input_tokens", BigInteger),
    _required("output_tokens", BigInteger),
    Column("cost", Double),
    _required("estimated", Boolean),
    _required("content", Text),  # JSON: the node's other fields
    Index("ix_orchestrator_nodes_parent", "parent", "started"),
)
spending = Table(
    "orchestrator_spending",
    metadata,
    Column("ledger", Text, primary_key=True),
    Column("share", Text, primary_key=True),  # each copy of a ledger writes its own row
    _conversation("run", index=True),
    _required("calls", BigInteger),
    _required("tokens", BigInteger),
    _required("cost", Double),
    _required("seconds", Double),
)
headcounts = Table(
    "orchestrator_headcounts",
    metadata,
    Column("turn", Text, primary_key=True),  # for a tool's calls, a slash and its name follow
    _conversation("run", index=True),
    _required("started", BigInteger),
)
calls = Table(
    "orchestrator_calls",
    metadata,
    Column("id", Text, primary_key=True),
    _conversation("run", index=True),
    _required("agent", Text, index=True),
    _required("task", Text),  # JSON: a preview of the task, for lists of runs
    Column("error", Text),  # the reply's error code, for lists of runs
    Column("request", LargeBinary),  # MessagePack; erased once answered or left
    Column("reply", LargeBinary),  # MessagePack
    Column("deadline", Double),
    Column("worker", Text),  # the private queue of the last worker that took the call
    Column("taken", Double),  # when the first worker took the call
    _required("takes", Integer),
)
events = Table(
    "orchestrator_events",
    metadata,
    Column("call", Text, ForeignKey("orchestrator_calls.id", ondelete="CASCADE"), primary_key=True),
    Column("take", Integer, primary_key=True),  # how many times the call had been taken
    Column("position", Integer, primary_key=True),
    _required("batch", LargeBinary),  # MessagePack; deleted once the caller has read it
)
rate_keys = Table(
    "orchestrator_rate_keys",
    metadata,
    Column("key", Text, primary_key=True),  # a hash, since a key may be any text or number
    _required("longest_window", Double),
)
rate_events = Table(
    "orchestrator_rate_events",
    metadata,
    _required("key", Text),
    _required("at", Double),
    _required("counter", Text),
    _required("amount", BigInteger),
    _required("total", BigInteger, server_default="0"),  # the counter's sum, up to this amount
    Index("ix_orchestrator_rate_events_key", "key", "at"),
    Index("ix_orchestrator_rate_events_at", "key", "counter", "at", "total"),
    Index("ix_orchestrator_rate_events_total", "key", "counter", "total"),
)
running_agents = Table(
    "orchestrator_running_agents",
    metadata,
    Column("key", Text, primary_key=True),
    Column("owner", BigInteger, primary_key=True),
    _required("agents", BigInteger),
)
