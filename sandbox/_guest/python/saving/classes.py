"""Saves the classes that snippets define, and their instances, without running their code.

Pickle's own way would call a metaclass, `__init_subclass__`, `__new__` and `__init__` a second
time, and would trust a `__getstate__` that leaves something out.
"""

import abc
import dataclasses
import gc
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple, cast

from sandbox._guest.python.language.bytecode import is_placeholder
from sandbox._guest.python.stored import Later, Reduction, Unsavable, filler, stored

_HEAP_TYPE = 1 << 9
_FIELDS = (MemberDescriptorType, GetSetDescriptorType)
_NATIVE_METHODS = (WrapperDescriptorType, MethodDescriptorType)
_MADE_AGAIN = {"_abc_impl", "__slotnames__"}
_IMMUTABLE = (tuple, str, bytes, int, float, complex)
_EXCEPTION_FIELDS = ("args", "__traceback__", "__cause__", "__context__")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
_CLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_abc: Any = vars(abc)


def is_native(kind: type) -> bool:
    """Say whether a class is written in C, so that its instances have state that is hidden."""
    return not kind.__flags__ & _HEAP_TYPE or any(
        each.__objclass__ is kind
        if type(each) in _NATIVE_METHODS
        else type(each) is BuiltinFunctionType and each.__self__ is kind
        for each in vars(kind).values()
    )


def is_hashed_by_identity(kind: Any) -> bool:
    """Say whether no set or dict needs an instance's state. One that has no hash counts too."""
    return kind.__hash__ is None or kind.__hash__ is object.__hash__


def reduce_class(kind: Any) -> Reduction:
    if is_native(kind):
        raise Unsavable
    own = {name: value for name, value in vars(kind).items() if name not in _MADE_AGAIN}
    # From Python 3.15, the descriptors of `__dict__` and `__weakref__` belong to `object`.
    fields = [
        name
        for name, value in own.items()
        if type(value) in _FIELDS and value.__objclass__ in (kind, object)
    ]
    slots = fields if "__slots__" in own else None
    registry = None
    if "_abc_impl" in vars(kind):
        registry = [each() for each in _abc["_get_dump"](kind)[0]]
    # The methods come first, because another attribute may be a set of this class's instances.
    methods = {name: value for name, value in own.items() if type(value) is FunctionType}
    others = {
        name: each for name, each in own.items() if name not in methods and name not in fields
    }
    state = Later(_fill_class, kind, (methods, [], None)), (others, list(vars(kind)), registry)
    arguments = type(kind), kind.__name__, kind.__qualname__, kind.__bases__, slots
    return _class, arguments, state, None, None, _finish_class


@stored
def _class(
    metaclass: type, name: str, qualname: str, bases: tuple[type, ...], slots: list[str] | None
) -> type:
    namespace = {"__qualname__": qualname} | ({} if slots is None else {"__slots__": slots})
    with ExitStack() as hooks:
        for base in {id(each): each for first in bases for each in first.__mro__}.values():
            if (hook := vars(base).get("__init_subclass__")) and not is_native(base):
                hooks.callback(type.__setattr__, base, "__init_subclass__", hook)
                type.__setattr__(base, "__init_subclass__", classmethod(lambda _: None))
        kind: type = type.__new__(metaclass, name, bases, namespace)
    if issubclass(metaclass, abc.ABCMeta):
        _abc["_abc_init"](kind)
    return kind


@filler
def _finish_class(kind: type, state: tuple[None, Any]) -> None:
    _fill_class(kind, state[1])
    _replace_placeholders(kind)


@filler
def _fill_class(kind: Any, state: tuple[dict[str, Any], list[str], list[type] | None]) -> None:
    attributes, order, registry = state
    (namespace,) = gc.get_referents(vars(kind))
    for name, value in attributes.items():
        if name.startswith("__") and name not in ("__dict__", "__name__", "__qualname__"):
            type.__setattr__(kind, name, value)  # this also connects a special method
        namespace[name] = value
    for name in filter(namespace.__contains__, order):
        namespace[name] = namespace.pop(name)
    type.__setattr__(kind, "__module__", namespace["__module__"])  # this clears Python's caches
    for subclass in filter(None, registry or ()):
        abc.ABCMeta.register(kind, subclass)


def _replace_placeholders(kind: type) -> None:
    """Generate the methods of a dataclass or a named tuple again, after an upgrade of Python.

    They have no source that could be compiled, so they are loaded with a placeholder as their code.
    """
    own = vars(kind)
    if not (names := [name for name, member in own.items() if is_placeholder(member)]):
        return
    if "__dataclass_fields__" in own:
        twin = _dataclass_like(kind)
    elif "_fields" in own:
        twin = cast(Any, namedtuple)(kind.__name__, own["_fields"], rename=True)
        twin.__new__.__defaults__ = kind.__new__.__defaults__
    else:
        raise Unsavable
    for name in names:
        type.__setattr__(kind, name, vars(twin)[name])


def _dataclass_like(kind: Any) -> Any:
    namespace = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    annotations = namespace["__annotations__"] = {}
    ordinary = {field.name for field in dataclasses.fields(kind)}
    for name, field in kind.__dataclass_fields__.items():
        if name in ordinary or "INITVAR" in field._field_type.name:
            annotations[name] = Any if name in ordinary else dataclasses.InitVar
            namespace[name] = dataclasses.field(**{n: getattr(field, n) for n in _FIELD_OPTIONS})
    if hasattr(kind, "__post_init__"):
        namespace["__post_init__"] = None
    options = {name: getattr(kind.__dataclass_params__, name) for name in _CLASS_OPTIONS}
    plain = type(kind.__name__, (), namespace)
    twin: Any = dataclasses.dataclass(**options, slots="__slots__" in vars(kind))(plain)
    # A frozen class's methods refer to the class that they were made for.
    for method in vars(twin).values():
        for cell in getattr(method, "__closure__", None) or ():
            with suppress(ValueError):  # it is empty
                if cell.cell_contents is plain or cell.cell_contents is twin:
                    cell.cell_contents = kind
    return twin


class _Contents(NamedTuple):
    """How to get what a native base class holds, and how to put it back."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _write_ordered(target: OrderedDict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    for key, value in items:
        OrderedDict.__setitem__(target, key, value)


def _write_exception(error: BaseException, values: list[Any]) -> None:
    for name, value in zip(_EXCEPTION_FIELDS, values, strict=True):
        vars(BaseException)[name].__set__(error, value)


_CONTENTS: dict[type, _Contents] = {
    OrderedDict: _Contents(lambda value: list(OrderedDict.items(value)), _write_ordered),
    dict: _Contents(lambda value: list(dict.items(value)), dict.update),
    list: _Contents(list.copy, list.extend),
    set: _Contents(lambda value: list(set.__iter__(value)), set.update),
    deque: _Contents(
        lambda value: (list(deque.__iter__(value)), value.maxlen),
        lambda target, contents: deque.__init__(target, *contents),
    ),
    BaseException: _Contents(
        lambda error: [vars(BaseException)[name].__get__(error) for name in _EXCEPTION_FIELDS],
        _write_exception,
    ),
}


def instance_reducer(kind: type) -> Callable[[Any], Reduction] | None:
    """Return what saves all of an instance's state, unless its native base class hides some."""
    native: Any = next(
        filter(is_native, (each for each in kind.__mro__ if not _adds_nothing(each)))
    )
    holder = next((each for each in _CONTENTS if issubclass(native, each)), None)
    is_standard = native.__module__ in ("builtins", "collections")
    is_immutable = any(native is each for each in _IMMUTABLE)
    if not (native is object or is_immutable or (holder and is_standard)):
        return None
    slots = list(_slots_of(kind))
    has_dict = bool(kind.__dictoffset__)

    def reduce(value: Any) -> Reduction:
        arguments = native.__getnewargs__(value) if is_immutable else ()
        if isinstance(value, BaseExceptionGroup):
            arguments = value.message, value.exceptions
        filled = []
        for owner, name, slot in slots:
            with suppress(AttributeError):  # it is empty
                filled.append((owner, name, slot.__get__(value)))
        attributes = object.__getattribute__(value, "__dict__") if has_dict else None
        state = attributes, filled, holder, holder and _CONTENTS[holder].read(value)
        return new_instance, (native, kind, *arguments), state, None, None, _fill_instance

    def reduce_plain(value: Any) -> Reduction:
        attributes = object.__getattribute__(value, "__dict__")
        return new_instance, new, attributes, None, None, _fill_attributes

    new = object, kind
    return reduce_plain if native is object and has_dict and not slots else reduce


def _adds_nothing(kind: type) -> bool:
    """Say whether a class is one, such as `Generic`, that is native only in some Pythons."""
    # `tzinfo` is as small, but only its own `__new__` can make an instance.
    return "__new__" not in vars(kind) and kind.__basicsize__ == object.__basicsize__


def _slots_of(kind: type) -> Iterator[tuple[type, str, Any]]:
    for owner in kind.__mro__:
        for name, slot in vars(owner).items():
            is_slot = type(slot) is MemberDescriptorType and slot.__objclass__ is owner
            if is_slot and name not in ("__dict__", "__weakref__"):
                yield owner, name, slot


@stored
def new_instance(native: Any, kind: type, *arguments: object) -> object:
    return native.__new__(kind, *arguments)


@filler
def _fill_attributes(value: object, attributes: dict[str, Any]) -> None:
    """The dict itself is put back, because a variable may hold it too."""
    object.__setattr__(value, "__dict__", attributes)


@filler
def _fill_instance(value: Any, state: tuple[Any, ...]) -> None:
    attributes, slots, holder, contents = state
    if attributes is not None:
        _fill_attributes(value, attributes)
    if holder:
        _CONTENTS[holder].write(value, contents)
    for owner, name, content in slots:
        slot = vars(owner)[name]
        # A native field that is not set reads as None, and some would not take that as the same.
        with suppress(AttributeError):
            if content is None and slot.__get__(value) is None:
                continue
        with suppress(AttributeError):  # it is read-only, and `__new__` has set it
            slot.__set__(value, content)
