"""Keeps a notebook's DataFrames from turning into records on their way through a cell."""

from collections.abc import Callable, Mapping
from typing import Any

from orchestrator._records.dataframes import has_rows
from orchestrator._records.errors import ConfigError

_CONTAINERS = (list, tuple, dict)
_PLAIN = {type(None), bool, int, float, str, bytes}
_TIMES = {"Timestamp", "Timedelta", "Period", "NaTType", "datetime64", "timedelta64"}


def input_for_pandas(inputs: Mapping[str, Any]) -> str | None:
    """Name an input with a DataFrame, a Series, or a time of pandas or numpy, at any depth."""
    return next((name for name, value in inputs.items() if _has(_needs_pandas, value)), None)


def check_keeps_frames(outputs: Mapping[str, Any], notebook: Mapping[str, Any]) -> None:
    for name, value in outputs.items():
        old = notebook.get(name)
        if _is_a_frame(old) and isinstance(value, _CONTAINERS) and not _has(_is_a_frame, value):
            raise ConfigError(
                f"-o {name}: that would replace the notebook's {type(old).__name__} with a "
                f"{type(value).__name__}. Give the result another name. The notebook's variables "
                "are unchanged."
            )


def _has(is_wanted: Callable[[object], bool], value: object) -> bool:
    waiting, seen = [value], set[int]()
    while waiting:
        if isinstance(each := waiting.pop(), _CONTAINERS):
            if id(each) not in seen:
                seen.add(id(each))
                items = each.values() if isinstance(each, dict) else each
                waiting += [item for item in items if type(item) not in _PLAIN]
        elif is_wanted(each):
            return True
    return False


def _needs_pandas(value: object) -> bool:
    if (kind := type(value)).__name__ in _TIMES:
        return kind.__module__.startswith(("pandas", "numpy"))
    return _is_a_frame(value)


def _is_a_frame(value: object) -> bool:
    """polars' and pyarrow's tables count too, since they cross as pandas' do."""
    return hasattr(type(value), "shape") and (has_rows(value) or hasattr(value, "to_pandas"))
