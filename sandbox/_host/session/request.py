"""Checks a snippet and its inputs before they are sent."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self, cast

from msgspec import Raw

from sandbox._host.functions.arguments import check_name
from sandbox._host.values.plain import pack, pack_input
from sandbox._host.values.result import SnippetError
from sandbox._wire import bounds
from sandbox._wire.forking import Language
from sandbox._wire.messages import READ_VARIABLE, RawPieces, RunCode
from sandbox._wire.text import sendable

_NO_INPUTS = Raw(pack([]))


class FunctionCall(NamedTuple):
    """Stands in for a snippet in `Session.run`, to call a function that the sandbox has.

    Its `name`, `args` and `kwargs` mean the same as in `Sandbox.call`.
    """

    name: str
    """The function's name. Dots lead into a table, an object or one of the host's modules."""
    args: Sequence[object]
    """Its positional arguments."""
    kwargs: Mapping[str, object]
    """Its keyword arguments."""

    @classmethod
    def reading(cls, variable: str | None = None) -> Self:
        """Make the call whose value is a copy of a variable.

        Where a snippet's own value would have a `repr`, at any depth, this call fails.

        Args:
            variable: The variable's name. With `None`, the value is a list of all their names.
        """
        return cls(READ_VARIABLE, [] if variable is None else [variable], {})


def check_call(call: FunctionCall, language: Language) -> None:
    if not isinstance(call.name, str):
        raise TypeError(f"a function's name must be text, not {type(call.name).__name__}")
    for part in () if call.name == READ_VARIABLE else call.name.split("."):
        check_name(part, language)
    if len(call.args) + len(call.kwargs) > bounds.ARGUMENTS:
        raise ValueError(f"a call may have {bounds.ARGUMENTS:,} arguments: pass a list")


def pack_arguments(call: FunctionCall, dataframes: bool) -> Raw:
    """Copy and encode a call's arguments, each as an input. Call it through `in_slices`."""
    pieces = RawPieces([b"\x92\xdd" + len(call.args).to_bytes(4)])
    pieces += [pack_input(value, dataframes=dataframes) for value in call.args]
    pieces.append(b"\xdf" + len(call.kwargs).to_bytes(4))
    for name, value in call.kwargs.items():
        pieces += [pack(name), pack_input(value, dataframes=dataframes)]
    return cast(Raw, pieces)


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


def run_message(source: bytes, inputs: Mapping[str, bytes], number: int) -> RunCode:
    if not inputs:
        return RunCode(source, _NO_INPUTS, number)
    # Joining the inputs would copy them all at once, on the event loop.
    pieces = RawPieces([b"\xdd" + len(inputs).to_bytes(4)])
    for name, packed in inputs.items():
        pieces += [b"\x92" + pack(name), packed]
    return RunCode(source, cast(Raw, pieces), number)
