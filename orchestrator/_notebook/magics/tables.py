"""Draws a cell's DataFrame with the notebook's pandas, under the display options of both sides."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from orchestrator._api.chat import Chat
from orchestrator._api.chat_access import evaluate
from sandbox.embedding import run_in_thread

CANNOT_BE_DRAWN = (ValueError, OverflowError, NotImplementedError)
"""pandas raises these for some values that it can hold, such as the year 10000."""

_NUMBERS = ("max_rows", "min_rows", "max_columns", "max_colwidth", "max_seq_items", "precision")
_MOST_CELLS = 100_000
"""A table that options would make larger is drawn at pandas' usual size."""
_USUAL_SIZE = {"max_rows": 60, "min_rows": 10, "max_columns": 20}
_LARGEST_PRECISION = 100
# Each leaves no variable behind. A guest starts with 1,000 columns, and otherwise as pandas does.
_READ_OPTIONS = f"""
def _read_display_options():
    import pandas
    first = dict(zip({_NUMBERS}, (60, 10, 1000, 50, 100, 6)), float_format=None)
    now = {{name: pandas.get_option("display." + name) for name in first}}
    return {{name: callable(now[name]) or now[name] for name in now if now[name] != first[name]}}
globals().pop("_read_display_options")()
"""
_FORMAT_FLOATS = """
def _format_the_floats():
    import pandas
    return [str(pandas.get_option("display.float_format")(float(each))) for each in {!r}]
globals().pop("_format_the_floats")()
"""


def as_html_and_text(value: Any, options: Mapping[str, Any]) -> tuple[str, str]:
    """`options` are laid over the notebook's own. pandas escapes all the text in the HTML."""
    import pandas as pd

    table = value.to_frame("" if value.name is None else value.name) if value.ndim == 1 else value
    chosen = {name: pd.get_option(f"display.{name}") for name in _NUMBERS} | dict(options)
    rows, columns = table.shape
    rows, columns = (
        min(rows, chosen["max_rows"] or rows),
        min(columns, chosen["max_columns"] or columns),
    )
    chosen |= _USUAL_SIZE if rows * columns > _MOST_CELLS else {}
    chosen["large_repr"] = "truncate"  # pandas does not escape the summary that is the other choice
    with pd.option_context(*chain(*((f"display.{n}", each) for n, each in chosen.items()))):
        return table._repr_html_() or "", repr(value)


async def options_in_the_sandbox(chat: Chat, value: Any) -> dict[str, Any]:
    """Return the display options that cells have set in the sandbox, for drawing `value`."""
    found = (await evaluate(chat, _READ_OPTIONS)).value
    if not isinstance(found, dict):
        return {}
    options = {name: found[name] for name in _NUMBERS if _is_valid(name, found.get(name, ""))}
    if found.get("float_format"):
        # The function cannot leave the sandbox, so a first drawing finds the numbers that it needs.
        texts: dict[str, str] = {}
        options["float_format"] = lambda number: texts.setdefault(str(number), str(number))
        with suppress(*CANNOT_BE_DRAWN):
            await run_in_thread(lambda: as_html_and_text(value, options))
        formatted = (await evaluate(chat, _FORMAT_FLOATS.format(list(texts)))).value
        if isinstance(formatted, list):
            texts.update(zip(list(texts), map(str, formatted), strict=False))
    return options


def _is_valid(name: str, value: object) -> bool:
    if name == "precision":
        return type(value) is int and 0 <= value <= _LARGEST_PRECISION
    return value is None or (type(value) is int and value >= 0)
