"""The fork server behind `child` imports this once, so that its children start quickly."""

# ruff: noqa: F401

import gc

import alembic.command
import anyio
import genai_prices.data
import pytest
import sqlalchemy.dialects.postgresql
import sqlalchemy.dialects.sqlite
from pydantic_ai.messages import ModelMessagesTypeAdapter

anyio.run(anyio.sleep, 0)  # loads the asyncio backend
ModelMessagesTypeAdapter.validate_python([])  # builds its schema

# Otherwise each child's garbage collector would walk all these objects, and so copy their pages.
gc.freeze()
