"""Generates the methods of a dataclass or a named tuple again, after an upgrade of Python.

They have no source that could be compiled, so they are loaded with a placeholder for their code.
"""

import collections
import dataclasses
from contextlib import suppress
from typing import Any, cast

from sandbox._guest.python.language.bytecode import is_placeholder
from sandbox._guest.python.stored import Unsavable

_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
_CLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")


def replace_placeholders(kind: type) -> None:
    own = vars(kind)
    if not (names := [name for name, member in own.items() if is_placeholder(member)]):
        return
    if "__dataclass_fields__" in own:
        twin = _dataclass_like(kind)
    elif "_fields" in own:
        twin = cast(Any, collections.namedtuple)(kind.__name__, own["_fields"], rename=True)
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
