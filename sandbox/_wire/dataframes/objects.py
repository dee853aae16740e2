"""Recognizes and measures the objects of pandas, numpy, polars and pyarrow, without imports."""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from sandbox._wire.dataframes import pandas_internals
from sandbox._wire.pacing import paced

ARRAY_KINDS = "biufcmMSUO"
"""The kinds of numpy dtype that cross as themselves. An array of any other becomes a list."""


def is_instance(value: object, module: str, name: str) -> bool:
    """Test `isinstance` against `module.name`, without importing the module if it is not loaded."""
    # A module that another thread is still importing may lack the name.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dataframe(value: Any) -> bool:
    """Say whether a value is a pandas DataFrame or Series, or a numpy array that can be sent.

    Args:
        value: Any object.
    """
    if is_instance(value, "numpy", "ndarray"):
        return value.dtype.kind in ARRAY_KINDS and not is_instance(value, "numpy.ma", "MaskedArray")
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series")


def is_arrow_table(value: object) -> bool:
    return is_instance(value, "pyarrow", "Table") or is_instance(value, "pyarrow", "RecordBatch")


def is_foreign(value: object) -> bool:
    """Say whether a value is a table or a Series of polars or pyarrow."""
    is_polars = is_instance(value, "polars", "DataFrame") or is_instance(value, "polars", "Series")
    return is_polars or is_arrow_table(value)


def as_pandas(value: Any) -> Any:
    """Convert a value for which `is_foreign` holds."""
    import pandas as pd
    import pyarrow as pa

    if is_instance(value, "polars", "Series"):
        return as_pandas(value.to_frame()).iloc[:, 0]
    table = value if is_arrow_table(value) else value.to_arrow()
    converted = table.to_pandas(use_threads=False)
    # pyarrow would turn integers with a null among them into floats, which lose digits.
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_exact = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
        if is_exact and column.null_count and name in converted:
            nullable = pd.Series(column, dtype=pd.ArrowDtype(column.type))
            converted[name] = nullable.convert_dtypes(dtype_backend="numpy_nullable").array
    return converted


def extent(shape: Iterable[int]) -> int:
    """Count cells. A row with no columns counts too, since it takes space once it is a list."""
    return math.prod(max(length, 1) for length in shape)


def buffer_size(value: Any) -> int:
    """Return the bytes in a DataFrame's buffers. Each Python object counts only as a pointer."""
    if is_foreign(value):
        return int(value.nbytes if is_arrow_table(value) else value.estimated_size())
    return sum(int(array.nbytes) for array in _arrays_in(value))


def memory_size(value: Any) -> int:
    """Estimate the memory that a DataFrame takes, with the Python objects in its cells."""
    size = 0
    for array in _arrays_in(value):
        size += int(array.nbytes)
        if array.dtype == object and not is_instance(array, "pandas", "MultiIndex"):
            cells = array.flat if is_instance(array, "numpy", "ndarray") else array.to_numpy()
            size += sum(map(sys.getsizeof, paced(cells)))
    return size


def _arrays_in(value: Any) -> Iterator[Any]:
    if is_instance(value, "pandas", "DataFrame"):
        yield from paced(pandas_internals.arrays_of(value))
    else:
        yield value
    yield from getattr(value, "axes", ())
