"""Collects the rows of many saves, so that each kind of statement runs once for all of them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Delete, Table

from orchestrator._store.transaction import Transaction


class RowChanges:
    """Removals are applied before any row is put, whatever the order in which they were noted."""

    def __init__(self) -> None:
        self._removals: dict[Delete, list[dict[str, Any]]] = defaultdict(list)
        self._rows: dict[Table, list[dict[str, Any]]] = defaultdict(list)

    def remove(self, statement: Delete, **parameters: Any) -> None:
        self._removals[statement].append(parameters)

    def put(self, table: Table, rows: Iterable[dict[str, Any]]) -> None:
        self._rows[table] += rows

    def apply(self, transaction: Transaction) -> None:
        for statement, parameters in self._removals.items():
            transaction.for_each(statement, parameters)
        for table, rows in self._rows.items():
            transaction.put(table, rows)
