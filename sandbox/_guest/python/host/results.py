"""Encodes what a run gives the host: a snippet's value, or a copy of a variable."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from sandbox._guest import hints
from sandbox._wire.dataframes.objects import is_instance
from sandbox._wire.dataframes.records import is_tabular
from sandbox._wire.exact import MarkingCopier
from sandbox._wire.packing import pack
from sandbox._wire.values import Copier, Named, to_plain


def pack_result(value: object, dataframes: bool, marker: bytes) -> bytes:
    """Encode a snippet's own value, in which an object that is not data becomes its `repr`."""
    if marker:
        data = MarkingCopier(marker, True, 0, dataframes).copy(value)
    else:
        data = Copier(True, 0, dataframes).copy_to_pack(value)
    return pack(data, convert=_plain_or_repr)


def _plain_or_repr(cell: object) -> Any:
    return to_plain(cell, or_repr=True)


def pack_variable(
    variables: Mapping[str, Any], dataframes: bool, marker: bytes, name: str | None = None
) -> bytes:
    """Encode the variable of that name, or with no name, a list of all their names.

    Unlike a snippet's value, the copy never holds a `repr`.
    """
    if name is None:
        return pack(list(variables))
    if name not in variables:
        raise NameError(f"the sandbox has no such variable.{hints.nearest(name, variables)}")
    make = partial(_MarkingDataCopier, marker) if marker else _DataCopier
    copy = make(or_repr=False, outer_levels=0, dataframes=dataframes).copy(variables[name])
    return pack(copy, convert=_copy_cell)


def _copy_cell(cell: object) -> Any:
    return _DataCopier(or_repr=False, outer_levels=0).copy(cell)


class _DataCopier(Copier):
    """Also refuses what a function's arguments would give as a name, as records or as its `str`."""

    def simplify(self, value: Any) -> Any:
        return NotImplemented if isinstance(value, Named) else super().simplify(value)

    def _becomes_lists(self, value: Any) -> bool:
        if is_tabular(value) and len(value.shape) == 2:
            raise TypeError("a DataFrame can be copied only with dataframes=True")
        if is_instance(value, "pandas", "Series") and value.index.dtype.kind == "O":
            _copy_cell(list(value.index))  # this raises for a label that is not data
        return super()._becomes_lists(value)


class _MarkingDataCopier(MarkingCopier, _DataCopier):
    pass
