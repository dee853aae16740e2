"""Keeps the columns of a printed table, which its package would drop to fit a terminal."""

import io
import os
from contextlib import redirect_stdout
from functools import wraps
from typing import Any

from sandbox._guest.python.packages.import_hooks import ImportHooks

_COLUMNS = 1000
"""A wider table would take seconds to print, and one row of it would fill a model's message."""
_WIDTH = 50 * _COLUMNS


def print_all_columns(hooks: ImportHooks) -> None:
    hooks.add("pandas", _adapt_pandas)
    hooks.add("polars", _adapt_polars)
    hooks.add("duckdb", _adapt_duckdb)


def _adapt_pandas(pandas: Any) -> None:
    pandas.set_option("display.max_columns", _COLUMNS)
    pandas.set_option("display.expand_frame_repr", False)


def _adapt_polars(_: Any) -> None:
    # `polars.Config` sets the same variables, but in `os.environ`, which is to stay empty.
    os.putenv("POLARS_FMT_MAX_COLS", str(_COLUMNS))
    os.putenv("POLARS_TABLE_WIDTH", str(_WIDTH))


def _adapt_duckdb(duckdb: Any) -> None:
    relation = duckdb.DuckDBPyRelation
    plain_show = relation.show

    @wraps(plain_show)
    def show(self: Any, **options: Any) -> None:
        plain_show(self, **{"max_width": _WIDTH} | options)

    def as_text(self: Any) -> str:
        with redirect_stdout(io.StringIO()) as text:
            show(self)
        return text.getvalue().removesuffix("\n")

    relation.show, relation.__str__, relation.__repr__ = show, as_text, as_text
