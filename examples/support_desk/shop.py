"""The shop's own database: its customers, their orders, and the lines that their chats show."""

import secrets
import sqlite3
from pathlib import Path
from typing import Any

_TABLES = """
CREATE TABLE IF NOT EXISTS customers (id INTEGER PRIMARY KEY, token TEXT UNIQUE, chat TEXT);
CREATE TABLE IF NOT EXISTS orders (
    id INTEGER PRIMARY KEY, customer INTEGER, item TEXT, price INTEGER, parcel TEXT, refund TEXT
);
CREATE TABLE IF NOT EXISTS lines (id INTEGER PRIMARY KEY, customer INTEGER, role TEXT, text TEXT);
"""
# A step of its own, so that a database whose lines have no keys gets them too.
_ADD_KEYS = """
BEGIN; ALTER TABLE lines ADD key TEXT; CREATE UNIQUE INDEX line_keys ON lines (customer, key); END;
"""
_SAMPLE_ORDERS = [("Desk lamp", 40, "delivered"), ("Kettle", 25, "on its way")]


class Shop:
    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, isolation_level=None)
        self._database.row_factory = sqlite3.Row
        self._database.executescript(_TABLES)
        if not self._rows("PRAGMA index_info(line_keys)"):
            self._database.executescript(_ADD_KEYS)

    def sign_up(self) -> str:
        """Add a customer with two orders, and return the secret token that identifies them."""
        token = secrets.token_urlsafe()
        [customer] = self._rows("INSERT INTO customers (token) VALUES (?) RETURNING id", token)
        for order in _SAMPLE_ORDERS:
            insert = "INSERT INTO orders (customer, item, price, parcel) VALUES (?, ?, ?, ?)"
            self._rows(insert, customer["id"], *order)
        return token

    def customer_with(self, token: str | None) -> int | None:
        found = self._rows("SELECT id FROM customers WHERE token = ?", token)
        return found[0]["id"] if found else None

    def chat_of(self, customer: int) -> str | None:
        chat: str | None = self._rows("SELECT * FROM customers WHERE id = ?", customer)[0]["chat"]
        return chat

    def set_chat(self, customer: int, chat: str) -> None:
        self._rows("UPDATE customers SET chat = ? WHERE id = ?", chat, customer)

    def orders_of(self, customer: int) -> list[dict[str, Any]]:
        columns = "id, item, price, parcel, refund IS NOT NULL AS refunded"
        orders = self._rows(f"SELECT {columns} FROM orders WHERE customer = ?", customer)
        return [order | {"refunded": bool(order["refunded"])} for order in orders]

    def refund(self, customer: int, order: int, amount: int, key: str) -> bool:
        """Refund an order at its price, once. A second try with the same key succeeds too."""
        update = """
            UPDATE orders SET refund = ?1
            WHERE id = ?2 AND customer = ?3 AND price = ?4 AND coalesce(refund, ?1) = ?1
            RETURNING item
        """
        with self._database:  # one transaction, so the chat has the line exactly if money has moved
            self._rows("BEGIN")
            refunded = self._rows(update, key, order, customer, amount)
            for each in refunded:
                self.write_line(customer, "receipt", f"Paid back ${amount}: {each['item']}", key)
        return bool(refunded)

    def lines_of(self, customer: int) -> list[dict[str, Any]]:
        columns = "coalesce(key, id) AS key, role, text"
        return self._rows(f"SELECT {columns} FROM lines WHERE customer = ? ORDER BY id", customer)

    def write_line(self, customer: int, role: str, text: str, key: str | None = None) -> None:
        """Add a line to a customer's chat, or change the one that has this key."""
        upsert = """
            INSERT INTO lines (customer, key, role, text) VALUES (?, ?, ?, ?)
            ON CONFLICT (customer, key) DO UPDATE SET text = excluded.text
        """
        text = text.encode(errors="replace").decode()  # SQLite refuses a lone surrogate
        self._rows(upsert, customer, key, role, text)

    def _rows(self, query: str, *values: object) -> list[dict[str, Any]]:
        return [dict(row) for row in self._database.execute(query, values)]
