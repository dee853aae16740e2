"""Prints and deletes stored runs, for `orchestrator runs`."""

import re
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from json import loads
from pathlib import Path
from typing import Any

from orchestrator._cli.progress import row
from orchestrator._cli.questions import describe
from orchestrator._cli.report import as_data, write_trace
from orchestrator._cli.turns import parse_labels
from orchestrator._display import states, text
from orchestrator._display.joining import joined
from orchestrator._records.errors import ConfigError
from orchestrator._records.summary import ConversationSummary
from orchestrator._records.text import as_exact_json
from orchestrator._records.trace import INTERRUPTED, Node
from orchestrator._store import conversations, listing, runs
from orchestrator._store.database import Database
from orchestrator._store.transaction import Transaction
from sandbox.embedding import to_plain

_RUNS_PER_TRANSACTION = 50  # few, because other writers wait for it on SQLite
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


async def list_runs(
    store: str, *, limit: int, json: bool, labels: Sequence[str] = (), state: str | None = None
) -> None:
    wanted = parse_labels(labels)
    async with _opened(store) as database:
        summaries = await database.read(lambda tx: runs.page(tx, wanted, state, None, limit))
    if json:
        text.write(as_exact_json(list(map(_as_data, summaries))), sys.stdout)
    elif summaries:
        _print_table(
            [("ID", "AGENT", "STATE", "UPDATED", "SPENT", "TASK"), *map(_cells, summaries)]
        )
    else:
        which = "no such runs" if labels or state else "no runs"
        text.write(f"The store has {which}.", sys.stderr)


async def show_run(store: str, id: str, *, json: bool, html: Path | None = None) -> None:
    def read(transaction: Transaction) -> tuple[ConversationSummary, Node, list[str]]:
        found = runs.summaries(transaction, [runs.root_row(transaction, id).id])
        if not found:
            raise ConfigError(f"{id} has just been deleted")
        messages = conversations.message_texts(transaction, id) if json else []
        return found[0], runs.trace_of(transaction, id), messages

    async with _opened(store) as database:
        summary, trace, messages = await database.read(read)
    if html:
        write_trace(trace, html, html=True)
    if json:
        whole = {"messages": list(map(loads, messages)), "trace": as_data(trace)}
        text.write(as_exact_json(_as_data(summary) | whole), sys.stdout)
    elif not html:
        _print_table([_cells(summary)[:-1]])
        for name, value in summary.labels.items():
            text.write(f"{name}={value}", sys.stdout)
        for line in _lines(joined([trace]), 0):
            text.write(line, sys.stdout)
        for request in summary.pending:
            text.write(f"\nPending, with the id {request.id}:\n{describe(request)}", sys.stdout)


async def delete_run(store: str, id: str) -> None:
    async with _opened(store) as database:
        await database.write(partial(runs.delete, id=id))
    text.write(f"Deleted {id}.", sys.stdout)


async def prune_runs(store: str, older_than: str, labels: Sequence[str] = ()) -> None:
    wanted, since = parse_labels(labels), time.time() - _seconds(older_than)
    before, found, deleted = listing.Position(since), 0, 0
    find = partial(listing.candidates, labels=wanted, state=None, limit=_RUNS_PER_TRANSACTION)
    async with _opened(store) as database:
        while batch := await database.read(partial(find, before=before)):
            ids = [each.id for each in batch]
            deleted += await database.write(partial(runs.delete_idle, ids=ids, since=since))
            before, found = batch[-1], found + len(batch)
    left = f" Kept {found - deleted:,}, in use now or since then." if found > deleted else ""
    text.write(f"Deleted {text.count(deleted, 'run')}.{left}", sys.stdout)


def _seconds(age: str) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", age)):
        raise ConfigError(
            f"--older-than takes a number and one of s, m, h and d, such as 30d, not {age!r}"
        )
    return float(match[1]) * _SECONDS_IN[match[2]]


@asynccontextmanager
async def _opened(store: str) -> AsyncIterator[Database]:
    database = Database(store, create=False)
    try:
        yield database
    finally:
        await database.close()


def _as_data(run: ConversationSummary) -> dict[str, Any]:
    plain: dict[str, Any] = to_plain(replace(run, pending=[]))
    return plain | {"pending": list(map(vars, run.pending))}


def _cells(run: ConversationSummary) -> tuple[str, ...]:
    return (
        run.id,
        run.agent,
        f"{run.state}, in use" if run.in_use and run.state != "running" else run.state,
        f"{datetime.fromtimestamp(run.updated):%Y-%m-%d %H:%M:%S}",
        text.spending(run.usage),
        text.one_line(run.task, 40),
    )


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for cells in rows:
        text.write("  ".join(map(str.ljust, cells, widths)).rstrip(), sys.stdout)


def _lines(node: Node, depth: int) -> Iterator[str]:
    worker = node.details.get("worker")
    # An interrupted node shows its input, because its result says only that its process died.
    shown = replace(node, result=node.input) if node.error == INTERRUPTED else node
    yield row(shown, depth).plain + (f" [on {worker}]" if worker else "")
    indent = "  " * (depth + 1)
    if (origin := text.origin(node)) and not states.is_denied(node):
        yield indent + origin
    for child in node.children:
        yield from _lines(child, depth + 1)
    if node.omitted:
        yield f"{indent}({node.omitted:,} more)"
    for failures in node.omitted_failures:
        message = text.one_line(failures["message"], 60)
        counted = "({count:,} in those: {kind} {name} {error})".format_map(failures)
        yield f"{indent}{counted} {message} (the first one's message)"
