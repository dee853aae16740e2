"""What the fork server in `helpers` imports once, so that each of its children need not."""

# ruff: noqa: F401

import gc

import alembic.command
import anyio
import genai_prices.data
import pytest
import sqlalchemy.dialects.postgresql
import sqlalchemy.dialects.sqlite

anyio.run(anyio.sleep, 0)  # loads the asyncio backend

# Otherwise each child's garbage collector would walk all these objects, and so copy their pages.
gc.freeze()
