"""The objects through which Python snippets call the host's functions."""

import ast
import builtins
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from sandbox._guest import hints
from sandbox._guest.channel import NO_KEYWORDS, Channel
from sandbox._guest.python.language.library import Halted
from sandbox._guest.python.stored import stored
from sandbox._wire import bounds
from sandbox._wire.messages import LAST_CALLS, Answer, Raise, Return
from sandbox._wire.packing import pack, unpack
from sandbox._wire.values import SCALARS, Copier, Named

_FEW = 10
_NOT_AWAITED = tuple(f"a value of type {kind} " for kind in ("coroutine", "Task", "DeferredCall"))


class Function(Named):
    def __init__(self, name: str, call: Callable[..., Any]) -> None:
        self.__name__ = name
        self.__call = call

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.__call(*args, **kwargs)

    def __repr__(self) -> str:
        return self.__name__


class Namespace(Named):
    def __init__(self, name: str, usage: str) -> None:
        self.__name__ = name
        self.__usage = usage

    def __call__(self, /, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{self} is not a function. {self.__usage}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        nearest = hints.nearest(name, vars(self))
        raise AttributeError(f"{self} has no '{name}'.{nearest} {self.__usage}", name=None)

    def __repr__(self) -> str:
        return self.__name__


def call_host(
    channel: Channel, dataframes: bool, name: str, /, *args: object, **kwargs: object
) -> Any:
    calls = channel.calls
    return value_of((calls.call_in_task or calls.call)(name, *_packed(dataframes, args, kwargs)))


def packed_call(
    function: Function, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[str, bytes, bytes] | None:
    """Return what a call would send to the host, or `None` if an adapter wraps the function."""
    call = vars(function)["_Function__call"]
    if not (type(call) is partial and call.func is call_host):
        return None
    _, dataframes, name = call.args
    return name, *_packed(dataframes, args, kwargs)


def _packed(
    dataframes: bool, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[bytes, bytes]:
    if not kwargs and len(args) < _FEW and SCALARS.issuperset(map(type, args)):
        return pack(list(args)), NO_KEYWORDS
    try:
        arguments = Copier(False, 2, dataframes).copy_to_pack([list(args), kwargs])
    except TypeError as error:
        if str(error).startswith(_NOT_AWAITED):
            error.args = (f"{error}. Write `await` before it to get its result",)
        raise
    positional, keywords = map(pack, arguments)
    if len(positional) + len(keywords) > bounds.VALUE_SIZE + dataframes * bounds.DATAFRAMES_SIZE:
        raise ValueError(bounds.TOO_LARGE)
    return positional, keywords


def value_of(reply: Answer) -> Any:
    if isinstance(reply, Return):
        return unpack(reply.value)
    raise _exception(reply) if isinstance(reply, Raise) else Halted


def last_calls_function(channel: Channel, dataframes: bool) -> Callable[[], Any]:
    def last_calls() -> Any:
        """Return the calls of the previous snippet that had finished."""
        return call_host(channel, dataframes, LAST_CALLS)

    return last_calls


@stored
def _message_of(error: Any) -> str:
    return str(error._message)


def _exception(reply: Raise) -> Exception:
    """Build an exception with the same name, message and built-in base class as the host's."""
    base = getattr(builtins, reply.base)
    kind: Any = type(reply.name, (base,), {"__str__": _message_of, "_message": reply.message})
    error: Exception = kind.__new__(kind)
    error.args = (reply.message,)
    if base is KeyError:
        # The message of a KeyError is not its key, but the `repr` of its key.
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            error.args = (ast.literal_eval(reply.message),)
    return error
