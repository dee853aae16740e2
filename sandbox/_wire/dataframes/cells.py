"""Converts the Python objects in a column of dtype `object` to tokens, and back.

A token is one byte for the type, followed by the value as text. The token of a container holds its
length, and its items follow it. Only the types here are ever built, and each from checked text.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import date
from itertools import chain
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from sandbox._wire import bounds
from sandbox._wire.dataframes import scalars
from sandbox._wire.dataframes.scalars import Scalar

# Python's hash of any other key is predictable, so that a map of them could take quadratic time.
_KEY_TYPES = frozenset({type(None), bool, float, str, bytes, date})


# Saved variables hold these codes, so each must keep its meaning.
_SCALARS: dict[type, Scalar] = {
    type(None): Scalar(b"0", lambda _: "", lambda _: None),
    type(pd.NA): Scalar(b"1", lambda _: "", lambda _: pd.NA),
    type(pd.NaT): scalars.NOT_A_TIME,
    bool: Scalar(b"?", str, "True".__eq__),
    int: Scalar(b"i", hex, lambda text: int(text, 16)),
    float: Scalar(b"f", repr, float),
    complex: Scalar(b"c", repr, complex),
    UUID: Scalar(b"u", str, UUID),
    **scalars.STANDARD,
    **{getattr(pd, name): scalar for name, scalar in scalars.OF_PANDAS.items()},
}
_READERS = {scalar.code: scalar.read for scalar in _SCALARS.values()}
_TEXT, _BYTES, _MAP, _INTERVAL, _ARRAY = b"s", b"b", b"{", b"I", b"A"
_SEQUENCES: dict[type, bytes] = {list: b"[", tuple: b"(", set: b"<", frozenset: b">"}
_SEQUENCE_TYPES = {code: kind for kind, code in _SEQUENCES.items()}
CONTAINER_CODES = frozenset({_MAP, _ARRAY, *_SEQUENCE_TYPES})


def tokens(cells: Iterable[Any], convert: Callable[[Any], Any], depth: int = 0) -> Iterator[bytes]:
    """Yield the tokens of some cells. `convert` gives plain data for a cell of any other type."""
    if depth > bounds.VALUE_DEPTH:
        raise ValueError(bounds.TOO_DEEP)
    for cell in cells:
        kind = type(cell)
        if kind is str:
            yield _TEXT + cell.encode(errors="surrogatepass")
        elif scalar := _SCALARS.get(kind):
            if len(text := scalar.write(cell)) > scalars.LONGEST:
                raise ValueError(f"a number in a cell may have {scalars.LONGEST:,} digits")
            yield scalar.code + text.encode()
        elif kind is bytes:
            yield _BYTES + cell
        elif container := _container(cell):
            yield container[0]
            yield from tokens(container[1], convert, depth + 1)
        else:
            yield from tokens([_python_scalar(cell, convert)], convert, depth + 1)


def _container(cell: Any) -> tuple[bytes, Iterable[Any]] | None:
    kind = type(cell)
    if kind in (dict, set, frozenset) and not all(map(_is_key, cell)):
        return None
    if kind is dict:
        return b"%s%d" % (_MAP, len(cell)), chain.from_iterable(list(cell.items()))
    if kind in _SEQUENCES:
        return b"%s%d" % (_SEQUENCES[kind], len(cell)), list(cell)
    if kind is pd.Interval:
        return _INTERVAL + cell.closed.encode(), (cell.left, cell.right)
    if kind is np.ndarray and cell.ndim == 1 and cell.dtype.char in "?bhilqBHILQefdO":
        return b"%s%s%d" % (_ARRAY, cell.dtype.char.encode(), len(cell)), cell.tolist()
    return None


def _python_scalar(cell: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(cell, np.datetime64):
        return pd.Timestamp(cell)
    if isinstance(cell, np.timedelta64):
        return pd.Timedelta(cell)
    is_numpy = isinstance(cell, np.generic) and not isinstance(cell.item(), np.generic)
    return cell.item() if is_numpy else convert(cell)


def next_cell(stream: Iterator[bytes], depth: int = 0) -> Any:
    """Build one cell from the tokens at the front of `stream`."""
    token = next(stream, b"")
    code, body = token[:1], token[1:]
    if code == _TEXT:
        return body.decode(errors="surrogatepass")
    if code == _BYTES:
        return body
    if len(body) > scalars.LONGEST or depth > bounds.VALUE_DEPTH:
        raise ValueError("a cell is past the limits")
    if read := _READERS.get(code):
        return read(body.decode())

    def items(count: bytes) -> Iterator[Any]:
        return (next_cell(stream, depth + 1) for _ in range(int(count)))

    if code == _MAP:
        return {_key(key): next_cell(stream, depth + 1) for key in items(body)}
    if code == _INTERVAL:
        return pd.Interval(*items(b"2"), closed=body.decode())
    if code == _ARRAY and body[:1] in b"?bhilqBHILQefdO":
        return np.fromiter(items(body[1:]), body[:1].decode())
    kind = _SEQUENCE_TYPES[code]
    return kind(map(_key, items(body)) if kind in (set, frozenset) else items(body))


def _is_key(value: Any) -> bool:
    return type(value) in _KEY_TYPES or (type(value) is int and value.bit_length() <= 64)


def _key(value: Any) -> Any:
    if not _is_key(value):
        raise ValueError("a map in a cell has a key that is not plain data")
    return value
