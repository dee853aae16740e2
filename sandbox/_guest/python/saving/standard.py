"""Saves the standard library's objects that pickle refuses, or would not bring back exactly."""

import _thread
import abc
import functools
import gc
import io
import itertools
import struct
import sys
import typing
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import (
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    TracebackType,
)
from typing import Any, NoReturn, cast

from sandbox._guest.python.concurrency import threads
from sandbox._guest.python.language import bytecode
from sandbox._guest.python.saving import classes, functions
from sandbox._guest.python.stored import Reduction, Unsavable, filler, stored

Reducer = Callable[[Any], Reduction]
_VIEWS = ("keys", "values", "items")


def reducer_for(kind: type) -> Reducer | None:
    logging = sys.modules.get("logging")
    return _reduce_logger if logging and issubclass(kind, logging.Logger) else _REDUCERS.get(kind)


def _refuse(value: object) -> NoReturn:
    raise Unsavable


@stored
def _method(function: Callable[..., Any], instance: object) -> MethodType:
    return MethodType(function, instance)


def _reduce_wrapper(wrapper: Any) -> Reduction:
    return type(wrapper), (wrapper.__func__,), vars(wrapper) or None


def _reduce_property(value: Any) -> Reduction:
    return type(value), (value.fget, value.fset, value.fdel, value.__doc__)


class _Plain:
    pass


@stored
def _field(owner: type, name: str) -> object:
    # From Python 3.15, classes share two descriptors that name `object`, which does not have them.
    return vars(owner if name in vars(owner) else _Plain)[name]


@stored
def _mapping_proxy(mapping: dict[Any, Any]) -> MappingProxyType[Any, Any]:
    return MappingProxyType(mapping)


def _reduce_view(base: type, method: str, view: object) -> Reduction:
    return _view, (base, method, *gc.get_referents(view))


@stored
def _view(base: type, method: str, mapping: dict[Any, Any]) -> object:
    return getattr(base, method)(mapping)


def _reduce_dict_iterator(method: str, iterator: Any) -> Reduction:
    """Pickle would make a list of what is left, which later changes to the dict would not reach."""
    remaining = iterator.__reduce__()[1][0]  # this raises if the dict has changed its size
    if not remaining:
        return _dict_iterator, (method, {}, 0, 0)
    mapping = gc.get_referents(iterator)[0]
    return _dict_iterator, (method, mapping, len(mapping), len(remaining))


@stored
def _dict_iterator(method: str, mapping: dict[Any, Any], length: int, remaining: int) -> object:
    if len(mapping) != length:  # the dict holds its own iterator, and is not filled in yet
        raise Unsavable
    iterator = iter(getattr(dict, method)(mapping))
    next(itertools.islice(iterator, length - remaining, length - remaining), None)
    return iterator


def _reduce_lock(is_reentrant: bool, is_native: bool, lock: Any) -> Reduction:
    if lock._is_owned() if is_reentrant else lock.locked():
        raise Unsavable
    return _lock, (is_reentrant, is_native)


@stored
def _lock(is_reentrant: bool, is_native: bool) -> object:
    if is_native:
        return _thread.RLock() if is_reentrant else _thread.allocate_lock()
    return threads.RLock() if is_reentrant else threads.Lock()


@stored
def _weak_reference(target: object, callback: Any) -> object:
    return weakref.ref(set()) if target is None else weakref.ref(target, callback)


def _reduce_file(file: Any) -> Reduction:
    """Only a closed file comes back. One is left over from each `with open(...) as file`."""
    is_text = type(file) is io.TextIOWrapper
    binary = file.buffer if is_text else file
    raw = getattr(binary, "raw", binary)
    if not (file.closed and type(raw) is io.FileIO):
        raise Unsavable
    text = (file.encoding, file.errors, vars(file)) if is_text else None
    return _closed_file, (raw.name, raw.mode, None if binary is raw else type(binary), text)


@stored
def _closed_file(name: str, mode: str, buffer: Any, text: tuple[Any, ...] | None) -> object:
    file: Any = io.FileIO(0, mode, closefd=False)  # standard input, which leads nowhere
    file.name = name
    file = buffer(file) if buffer else file
    if text:
        file = io.TextIOWrapper(file, *text[:2])
        vars(file).update(text[2])
    file.close()
    return file


def _reduce_traceback(traceback: TracebackType | None) -> Reduction:
    """Its frames come back with their files, functions and lines, and without their variables."""
    entries = []
    while traceback:
        code = traceback.tb_frame.f_code
        entries.append((code.co_filename, code.co_name, traceback.tb_lineno))
        traceback = traceback.tb_next
    return _traceback, (entries,)


@stored
def _traceback(entries: list[tuple[str, str, int]]) -> TracebackType | None:
    traceback = None
    for filename, name, line in reversed(entries):
        code = _no_code.__code__.replace(co_filename=filename, co_name=name)
        frame = cast(Any, FunctionType(code, {}))().gi_frame
        traceback = TracebackType(traceback, frame, -1, line)
    return traceback


def _no_code() -> Iterator[None]:
    """A generator's frame has no link to a caller, whose variables it would keep alive."""
    yield


def _reduce_logger(logger: Any) -> Reduction:
    names = ("level", "propagate", "disabled", "handlers", "filters", "parent")
    name = logger.name if logger.parent else None
    state = {each: getattr(logger, each) for each in names}
    return sys.modules["logging"].getLogger, (name,), state, None, None, _fill_logger


@filler
def _fill_logger(logger: Any, state: dict[str, Any]) -> None:
    vars(logger).update(state)
    logger.setLevel(logger.level)  # this clears what it has cached


def _reduce_type_variable(variable: Any) -> Reduction:
    """Pickle would look it up by its name, which no variable need have."""
    if reduce := classes.instance_reducer(type(variable)):  # it is not native in this Python
        return reduce(variable)
    names = ("bound", "covariant", "contravariant", "infer_variance")
    options = {n: getattr(variable, f"__{n}__") for n in names if hasattr(variable, f"__{n}__")}
    if getattr(variable, "has_default", bool)():
        options["default"] = variable.__default__
    constraints = getattr(variable, "__constraints__", ())
    kind: Callable[..., object] = type(variable)
    return functools.partial(kind, **options), (variable.__name__, *constraints)


_REDUCERS: dict[type, Reducer] = {
    CodeType: bytecode.reduce_code,
    CellType: functions.reduce_cell,
    MethodType: lambda method: (_method, (method.__func__, method.__self__)),
    MappingProxyType: lambda proxy: (_mapping_proxy, tuple(gc.get_referents(proxy))),
    TracebackType: _reduce_traceback,
    weakref.ref: lambda reference: (_weak_reference, (reference(), reference.__callback__)),
    weakref.finalize: _refuse,  # what it is to do is kept elsewhere
    struct.Struct: lambda value: (struct.Struct, (value.format,)),
    _thread.LockType: functools.partial(_reduce_lock, False, True),
    _thread.RLock: functools.partial(_reduce_lock, True, True),
    threads.Lock: functools.partial(_reduce_lock, False, False),
    threads.RLock: functools.partial(_reduce_lock, True, False),
    **dict.fromkeys((classmethod, staticmethod), _reduce_wrapper),
    **dict.fromkeys((property, abc.abstractproperty), _reduce_property),
    **dict.fromkeys(
        (GetSetDescriptorType, MemberDescriptorType),
        lambda field: (_field, (field.__objclass__, field.__name__)),
    ),
    **dict.fromkeys(
        (typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple, typing.NewType),
        _reduce_type_variable,
    ),
    **dict.fromkeys(
        (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO),
        _reduce_file,
    ),
    **{
        type(getattr(base(), method)()): functools.partial(_reduce_view, base, method)
        for base in (dict, OrderedDict)
        for method in _VIEWS
    },
    **{
        type(iter(getattr({}, method)())): functools.partial(_reduce_dict_iterator, method)
        for method in _VIEWS
    },
}
