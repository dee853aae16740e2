"""Functions that read a store, and that run code in a child process which a test can kill."""

import json
import multiprocessing
import sys
from contextlib import contextmanager
from functools import partial

import anyio
import pytest
import sqlalchemy
from typer.testing import CliRunner

from orchestrator._cli.main import app
from tests import preloaded

one_store_for_each_language = pytest.mark.parametrize(
    ("language", "store"), [("lua", "sqlite"), ("python", "postgres")], indirect=True
)
"""For slow tests. A store holds a sandbox's state as bytes, whichever language wrote them."""

_CHILD = """
import anyio, multiprocessing.connection
pipe = multiprocessing.connection.Connection(0)
main, args = pipe.recv()
anyio.run(main, pipe, *args)
"""


@contextmanager
def child(main, *args):
    """Run an async function in another process. Its first argument is its end of a pipe."""
    ours, theirs = multiprocessing.Pipe()
    with preloaded.Popen([sys.executable, "-c", _CHILD], stdin=theirs) as process:
        theirs.close()
        ours.send((main, args))
        process.pipe = ours
        yield process


def kill(process):
    process.kill()
    process.wait()


@contextmanager
def connected(store):
    engine = sqlalchemy.create_engine(store.replace("postgresql:", "postgresql+psycopg:"))
    try:
        with engine.begin() as connection:
            yield connection
    finally:
        engine.dispose()


def sql(store, *statements):
    """Run the statements in one transaction, and return the rows of the last one."""
    with connected(store) as connection:
        results = [connection.execute(sqlalchemy.text(each)) for each in statements]
        return [tuple(row) for row in results[-1]] if results[-1].returns_rows else []


def everything_in(store):
    from orchestrator._store.tables import metadata

    names = [*metadata.tables, "orchestrator_alembic_version"]
    return {name: sorted(sql(store, f"SELECT * FROM {name}"), key=repr) for name in names}


async def command(*arguments):
    invoke = partial(CliRunner().invoke, app, list(map(str, arguments)), catch_exceptions=False)
    return await anyio.to_thread.run_sync(invoke)


async def runs(store, *arguments):
    """Run `orchestrator runs ... --json`, and return its parsed output."""
    result = await command("runs", *arguments, "--store", store, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def walk(node):
    yield node
    for below in node["children"]:
        yield from walk(below)


def said(messages):
    """The content of each part of these messages. For a tool call, that is its arguments."""
    parts = [part for message in messages for part in message.parts]
    return [part.content if hasattr(part, "content") else part.args for part in parts]
