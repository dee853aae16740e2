"""Alembic runs this file inside the transaction that `format.migrate` was given."""

from alembic import context

from orchestrator._store.format import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
