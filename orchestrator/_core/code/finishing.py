"""The arguments of `finish`, with which a snippet gives its agent's answer."""

from typing import Any


def finishing_value(args: list[Any], kwargs: dict[str, Any]) -> Any:
    if len(args) + len(kwargs) > 1 or kwargs.keys() - {"value"}:
        raise TypeError("finish takes one value: put several in a list or a map")
    return args[0] if args else kwargs.get("value")
