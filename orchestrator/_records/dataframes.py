"""What a model or a person is shown in place of a DataFrame, a Series or an array."""

import math
from collections.abc import Callable
from typing import Any

from sandbox.embedding import cut

_ROWS = 5
_COLUMNS = 60
_ARRAY_ITEMS = 10
_CELL_LENGTH = 80


def summary(value: Any, as_json: Callable[[Any, int], str]) -> dict[str, Any]:
    """Return its shape, its types and a few rows. The work does not grow with its size."""

    def shown(cell: Any) -> Any:
        if cell is None or isinstance(cell, int | float):
            return None if isinstance(cell, float) and math.isnan(cell) else cell
        if isinstance(cell, bytes | list | tuple | dict):
            return as_json(cell, _CELL_LENGTH)
        if isinstance(cell, set | frozenset):
            return f"a set of {len(cell):,} items"
        return cut(str(cell), _CELL_LENGTH)

    def cells(column: Any) -> list[Any]:
        pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
        return [None if is_missing else shown(cell) for cell, is_missing in pairs]

    told: dict[str, Any] = {"type": type(value).__name__, "shape": list(value.shape)}
    if not hasattr(value, "iloc"):
        first = value.flat[:_ARRAY_ITEMS]
        items = (first.astype(str) if first.dtype.kind in "mM" else first).tolist()
        return told | {"dtype": str(value.dtype), "first_items": [*map(shown, items)]}

    index = value.index[:_ROWS]
    has_labels = any(name is not None for name in index.names) or not _is_range(index)
    levels = [index.get_level_values(n) for n in range(min(index.nlevels, _COLUMNS)) if has_labels]
    if value.ndim == 1:
        columns = [value.iloc[:_ROWS]]
    else:
        columns = [value.iloc[:_ROWS, n] for n in range(min(value.shape[1], _COLUMNS))]
    for heading, parts in (("index", levels), ("columns", columns)):
        if parts:
            told[heading] = [_heading(shown(part.name), part.dtype) for part in parts]
    if value.ndim == 2 and value.shape[1] > _COLUMNS:
        told["columns"].append(f"and {value.shape[1] - _COLUMNS:,} more")
    return told | {"first_rows": [*map(list, zip(*map(cells, levels + columns), strict=True))]}


def _is_range(index: Any) -> bool:
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)


def _heading(name: object, dtype: object) -> str:
    return str(dtype) if name is None else f"{name}: {dtype}"
