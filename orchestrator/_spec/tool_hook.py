"""The hook around every tool call."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

ToolHook: TypeAlias = Callable[..., Awaitable[Any]]
