"""Cooperative concurrency for Python snippets."""

from collections.abc import Callable
from types import CodeType
from typing import Any

from sandbox._guest.channel import Channel


class Concurrency:
    def __init__(self, channel: Channel) -> None:
        self.builtins: dict[str, Any] = {}

    def after_import(self) -> None:
        pass

    def evaluate(self, code: CodeType, globals: dict[str, Any]) -> Any:
        return eval(code, globals)

    def call(self, function: Callable[[], Any]) -> Any:
        return function()

    def end_run(self) -> None:
        pass
