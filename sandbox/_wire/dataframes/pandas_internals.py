"""Every use of a name that is private to pandas, and every difference between its releases.

Importing this module does not import pandas.
"""

import sys
from collections.abc import Iterator
from typing import Any

BLOCK = "pandas._libs.internals", "Block"
SHARERS = "pandas._libs.internals", "BlockValuesRefs"
"""Blocks and indexes that share memory have one of these in common, and copy before they write."""
SERIES_MANAGER = "pandas.core.internals.managers", "SingleBlockManager"
PLOTTING_MODULE = "pandas.plotting._matplotlib"


def release() -> list[int]:
    """Return pandas' major and minor version, or nothing if it is not loaded."""
    version = getattr(sys.modules.get("pandas"), "__version__", "")
    return [int(number) for number in version.split(".")[:2] if number.isdigit()]


def string_dtype(storage: str, has_na: bool) -> Any:
    """Return the dtype of text in which a missing value is `pd.NA`, or else NaN."""
    from pandas import StringDtype

    if has_na:
        return StringDtype(storage)
    if release() < [2, 3]:
        return StringDtype("pyarrow_numpy")  # its only one with NaN
    return StringDtype(storage, float("nan"))


def arrays_of(table: Any) -> Iterator[Any]:
    """Yield a DataFrame's arrays. The public ways take 50 microseconds for each column."""
    return (block.values for block in table._mgr.blocks)


def values_and_mask(nullable: Any) -> list[Any]:
    """Return the two arrays inside a nullable one. The public way copies them."""
    return [nullable._data, nullable._mask]


def set_frequency(index: Any, offset: Any) -> None:
    """Setting `freq` would check it row by row, which can take minutes. A wrong one is harmless."""
    (index._data if release() < [3, 1] else index)._freq = offset


def unchecked_categories(categories: Any, is_ordered: bool) -> Any:
    from pandas import CategoricalDtype

    return CategoricalDtype._from_fastpath(categories, is_ordered)


def parts_of_block(block: Any) -> tuple[Any, Any, int, Any]:
    return block.values, block.mgr_locs.indexer, block.ndim, block.refs


def block_from(values: Any, placement: Any, dimensions: int, sharers: Any) -> Any:
    from pandas._libs.internals import BlockPlacement
    from pandas.core.internals.blocks import new_block

    return new_block(values, BlockPlacement(placement), ndim=dimensions, refs=sharers)


def parts_of_manager(manager: Any) -> tuple[Any, Any]:
    return manager.blocks[0], manager.axes[0]


def sharers_of(index: Any) -> Any:
    return vars(index).get("_references")  # a `RangeIndex` has a property that makes new ones


def set_sharers(index: Any, sharers: Any) -> None:
    index._references = sharers
    sharers.add_index_reference(index)
