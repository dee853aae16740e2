"""Saves functions by value, with their closures and the contents of their caches."""

import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakValueDictionary

from sandbox._guest.python.saving.names import is_of_the_guest
from sandbox._guest.python.stored import Reduction, Unsavable, filler, stored

CachedFunction = type(functools.cache(len))
_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__dict__", "__type_params__"),
)
_owners: WeakValueDictionary[int, type] = WeakValueDictionary()
"""Classes, by the ids of their namespaces."""


def reduce_function(function: Any) -> Reduction:
    scope: dict[str, Any] | str = function.__globals__
    module = function.__globals__.get("__name__")
    if isinstance(module, str) and getattr(sys.modules.get(module), "__dict__", None) is scope:
        if is_of_the_guest(module):
            raise Unsavable
        scope = module
    state = {name: getattr(function, name) for name in _ATTRIBUTES if hasattr(function, name)}
    # From Python 3.14 on, reading `__annotations__` would evaluate them.
    annotations = "__annotate__" if getattr(function, "__annotate__", None) else "__annotations__"
    state[annotations] = getattr(function, annotations)
    code = function.__code__
    arguments = code, scope, function.__builtins__, code.co_freevars, function.__closure__ or ()
    return _function, arguments, state, None, None, _fill_function


@stored
def _function(
    code: CodeType,
    scope: dict[str, Any] | str,
    builtins: dict[str, Any],
    names: tuple[str, ...],
    cells: tuple[CellType, ...],
) -> FunctionType:
    if isinstance(scope, str):
        __import__(scope)
        scope = vars(sys.modules[scope])
    scope.setdefault("__builtins__", builtins)  # a scope that holds this function is still empty
    by_name = dict(zip(names, cells, strict=True))
    return FunctionType(code, scope, closure=tuple(by_name[name] for name in code.co_freevars))


@filler
def _fill_function(function: FunctionType, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(function, name, value)


def reduce_cell(cell: CellType) -> Reduction:
    """A cell is an object of its own, so that the closures which share one still do."""
    try:
        contents = cell.cell_contents
    except ValueError:  # it is empty
        return _cell, ()
    if (kind := _class_with_namespace(contents)) is not None:
        return _cell, (), kind, None, None, _fill_cell_with_namespace
    return _cell, (), (contents,), None, None, _fill_cell


def _class_with_namespace(value: object) -> type | None:
    """From Python 3.14 on, a class's annotations have a cell that holds its own namespace."""
    if type(value) is not dict or "__firstlineno__" not in value:
        return None
    if id(value) not in _owners:
        for each in gc.get_referrers(value):
            if isinstance(each, type) and gc.get_referents(vars(each))[0] is value:
                _owners[id(value)] = each
    return _owners.get(id(value))


@stored
def _cell() -> CellType:
    return CellType()


@filler
def _fill_cell(cell: CellType, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


@filler
def _fill_cell_with_namespace(cell: CellType, kind: type) -> None:
    (cell.cell_contents,) = gc.get_referents(vars(kind))


class _Forwarder(functools.partial[Any]):
    """What a restored cache calls. It gives the saved results, and later calls the function."""

    def forward_to(self, function: Callable[..., Any]) -> None:
        self.__setstate__((function, (), {}, None))  # type: ignore[attr-defined]


def reduce_cached_function(cached: Any) -> Reduction:
    """The results are kept, because a function may have called the host or drawn a number."""
    hits, misses, size, count = cached.cache_info()
    cache, function, separator = _inside(cached)
    # A bounded cache lists a key, a result and a type for each entry, the least recent first.
    held = gc.get_referents(cached)[1 : 1 + 3 * count]
    entries = list(zip(held[::3], held[1::3], strict=True) if size else cache.items())
    if len(entries) != count or any(key not in cache for key, _ in entries):
        raise Unsavable
    is_typed = vars(cached)["cache_parameters"]()["typed"]
    calls = [(*_arguments(key, separator, is_typed), result) for key, result in entries]
    function = function.func if type(function) is _Forwarder else function
    attributes = {name: each for name, each in vars(cached).items() if name != "cache_parameters"}
    state = function, attributes, calls, hits, misses
    return _cached_function, (size, is_typed), state, None, None, _fill_cached_function


def _inside(cached: object) -> tuple[dict[Any, Any], Any, object]:
    """Return a cache's entries, its function, and what comes before the keywords in its keys."""
    referents = gc.get_referents(cached)
    last = max(at for at, each in enumerate(referents) if type(each) is object)
    cache, function, separator = referents[last - 2 : last + 1]
    return cache, function, separator


def _arguments(key: Any, separator: object, is_typed: bool) -> tuple[tuple[Any, ...], Any]:
    if type(key) is not tuple:
        return (key,), {}
    at = next((at for at, each in enumerate(key) if each is separator), None)
    if at is None:
        return key[: len(key) // 2] if is_typed else key, {}
    end = at + 1 + (len(key) - 2 * at - 1) // 3 * 2 if is_typed else len(key)
    return key[:at], dict(zip(key[at + 1 : end : 2], key[at + 2 : end : 2], strict=True))


@stored
def _cached_function(size: int | None, is_typed: bool) -> Any:
    return functools.lru_cache(size, is_typed)(_Forwarder(len))


@filler
def _fill_cached_function(cached: Any, state: tuple[Any, ...]) -> None:
    function, attributes, calls, hits, misses = state
    forwarder, results = _inside(cached)[1], (result for _, _, result in calls)
    forwarder.forward_to(lambda *args, **kwargs: next(results))
    for args, kwargs, _ in calls:
        cached(*args, **kwargs)
    forwarder.forward_to(function)
    vars(cached).update(attributes)
    for offset, count in zip(_counter_offsets(), (hits, misses), strict=True):
        ctypes.c_ssize_t.from_address(id(cached) + offset).value = count


@functools.cache
def _counter_offsets() -> list[int]:
    """Find where a cache counts its hits and its misses, by looking for known counts in one."""
    sample = functools.cache(abs)
    for number in [*range(23), *[0] * 29]:
        sample(number)
    size = ctypes.sizeof(ctypes.c_ssize_t)
    words = list((ctypes.c_ssize_t * (sample.__sizeof__() // size)).from_address(id(sample)))
    return [words.index(count) * size for count in (29, 23)]
