"""Checks a snippet and its inputs before they are sent."""

from collections.abc import Mapping
from typing import cast

from msgspec import Raw

from sandbox._host.plain import pack, pack_input
from sandbox._host.result import SnippetError
from sandbox._wire import bounds
from sandbox._wire.messages import RawPieces, Run
from sandbox._wire.text import sendable

_NO_INPUTS = Raw(pack([]))


def source_of(code: str) -> bytes | SnippetError:
    if not isinstance(code, str):
        raise TypeError(f"code must be text, not {type(code).__name__}")
    source = sendable(code[: bounds.MAX_CODE_SIZE + 2]).removeprefix("\ufeff").encode()
    if len(source) > bounds.MAX_CODE_SIZE:
        limit = bounds.MAX_CODE_SIZE // bounds.KB
        return SnippetError("refused", f"the code is longer than the limit of {limit} kB")
    return source


def pack_inputs(inputs: Mapping[str, object], *, dataframes: bool = False) -> dict[str, bytes]:
    """Copy and encode values that are to become variables. Call it through `in_slices`.

    Args:
        inputs: The values, under the names of the variables that are to hold them.
        dataframes: Whether the sandbox takes DataFrames, Series and arrays as themselves.

    Raises:
        TypeError: A value is not plain data.
        ValueError: A value is past a limit, or a name is not one that a variable could have.
    """
    for name in inputs:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"the input {name!r} needs a name that a variable could have")
    return {name: pack_input(value, dataframes=dataframes) for name, value in inputs.items()}


def run_message(source: bytes, inputs: Mapping[str, bytes], number: int) -> Run:
    if not inputs:
        return Run(source, _NO_INPUTS, number)
    # Joining the inputs would copy them all at once, on the event loop.
    pieces = RawPieces([b"\xdd" + len(inputs).to_bytes(4)])
    for name, packed in inputs.items():
        pieces += [b"\x92" + pack(name), packed]
    return Run(source, cast(Raw, pieces), number)
