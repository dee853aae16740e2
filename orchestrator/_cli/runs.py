"""Prints stored runs, for `orchestrator runs list` and `orchestrator runs show`."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import partial
from json import loads
from pathlib import Path
from typing import Any, TypeVar

from orchestrator._cli.progress import row
from orchestrator._cli.questions import describe
from orchestrator._cli.report import as_data, write_trace
from orchestrator._display import text
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.text import as_exact_json
from orchestrator._records.trace import INTERRUPTED, Node
from orchestrator._store import conversations, logs, runs
from orchestrator._store.database import Database
from orchestrator._store.transaction import Transaction
from sandbox.embedding import to_plain

T = TypeVar("T")


async def print_list(store: str, limit: int, *, json: bool) -> None:
    summaries = await _read(store, partial(runs.latest, limit=limit))
    if json:
        text.write(as_exact_json(to_plain(summaries)), sys.stdout)
    elif summaries:
        _print_table(
            [("ID", "AGENT", "STATE", "UPDATED", "SPENT", "TASK"), *map(_cells, summaries)]
        )
    else:
        text.write("The store has no runs.", sys.stderr)


async def print_run(store: str, id: str, *, html: Path | None, json: bool) -> None:
    def read(
        transaction: Transaction,
    ) -> tuple[runs.Summary, Node, list[str], list[ApprovalRequest]]:
        [summary] = runs.summaries(transaction, [runs.root_row(transaction, id)])
        messages = conversations.message_texts(transaction, id) if json else []
        return summary, runs.trace_of(transaction, id), messages, logs.pending(transaction, id)

    summary, trace, messages, pending = await _read(store, read)
    if html:
        write_trace(trace, html, html=True)
    if json:
        whole: Any = {"messages": list(map(loads, messages)), "trace": as_data(trace)}
        whole["pending"] = list(map(vars, pending))
        text.write(as_exact_json(to_plain(summary) | whole), sys.stdout)
    elif not html:
        _print_table([_cells(summary)[:-1]])
        for line in _lines(trace, 0):
            text.write(line, sys.stdout)
        for request in pending:
            text.write(f"\nPending, with the id {request.id}:\n{describe(request)}", sys.stdout)


async def _read(store: str, work: Callable[[Transaction], T]) -> T:
    database = Database(store, create=False)
    try:
        return await database.read(work)
    finally:
        await database.close()


def _cells(run: runs.Summary) -> tuple[str, ...]:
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
    if origin := text.origin(node):
        yield indent + origin
    for child in node.children:
        yield from _lines(child, depth + 1)
    if node.omitted:
        yield f"{indent}({node.omitted:,} more)"
    for failures in node.omitted_failures:
        message = text.one_line(failures["message"], 60)
        yield indent + "({count:,} in those: {kind} {name} {error}) ".format_map(failures) + message
