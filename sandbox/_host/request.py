"""Checks a snippet and its inputs before they are sent."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from sandbox._host.plain import pack, to_plain
from sandbox._host.result import SnippetError
from sandbox._wire import bounds
from sandbox._wire.messages import Run
from sandbox._wire.text import sendable

_NO_INPUTS = Raw(pack([]))


def request_for(
    code: str, inputs: Mapping[str, object] | None, dataframes: bool
) -> Run | SnippetError:
    if not isinstance(code, str):
        raise TypeError(f"code must be text, not {type(code).__name__}")
    source = sendable(code[: bounds.MAX_CODE_SIZE + 2]).removeprefix("\ufeff").encode()
    if len(source) > bounds.MAX_CODE_SIZE:
        limit = bounds.MAX_CODE_SIZE // bounds.KB
        return SnippetError("refused", f"the code is longer than the limit of {limit} kB")
    return Run(source, Raw(pack(plain_inputs(inputs, dataframes))) if inputs else _NO_INPUTS)


def plain_inputs(inputs: Mapping[str, object], dataframes: bool = False) -> list[Any]:
    """Copy a run's inputs as plain data, and return them as `[name, value]` pairs.

    Args:
        inputs: The values, under the names of the variables that are to hold them.

    Raises:
        TypeError: A value is not plain data.
        ValueError: A value is past a limit, or a name is not one that a variable could have.
    """
    for name in inputs:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"the input {name!r} needs a name that a variable could have")
    pairs: list[Any] = to_plain(list(inputs.items()), outer_levels=2, dataframes=dataframes)
    return pairs
