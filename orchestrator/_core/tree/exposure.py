"""The untrusted sources whose data has reached a conversation."""

from collections.abc import Callable, Iterable

THE_TASK = "the task"
"""The source that the run option `untrusted=True` adds."""


class Exposure:
    """Only ever grows, because nobody can tell what a model or a snippet has kept.

    Args:
        sources: Those that it begins with.
        on_change: Is called as soon as a source is added, before its data goes anywhere.
    """

    def __init__(
        self, sources: Iterable[str] = (), on_change: Callable[[], None] | None = None
    ) -> None:
        self.sources = tuple(sources)
        self._on_change = on_change

    def __bool__(self) -> bool:
        return bool(self.sources)

    def lacks(self, sources: Iterable[str]) -> bool:
        return any(source not in self.sources for source in sources)

    def add(self, sources: Iterable[str]) -> None:
        if new := [source for source in sources if source not in self.sources]:
            self.sources += tuple(dict.fromkeys(new))
            if self._on_change:
                self._on_change()
