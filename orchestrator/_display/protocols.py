"""The parts of a trace that the display reads. `Node` and `Usage`, in `_records`, have them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, Self


class ShownUsage(Protocol):
    @property
    def requests(self) -> int: ...
    @property
    def tokens(self) -> int: ...
    @property
    def cost(self) -> float | None: ...
    @property
    def estimated(self) -> bool: ...


class ShownImage(Protocol):
    @property
    def data(self) -> bytes: ...
    @property
    def media_type(self) -> str: ...


class ShownNode(Protocol):
    id: str
    name: str
    started: float
    ended: float | None
    input: str
    error: str | None
    result: str
    output: str
    omitted: int

    @property
    def kind(self) -> str: ...
    @property
    def status(self) -> str: ...
    @property
    def waited(self) -> float: ...
    @property
    def details(self) -> Mapping[str, Any]: ...
    @property
    def omitted_failures(self) -> Sequence[Mapping[str, Any]]: ...
    @property
    def images(self) -> Sequence[ShownImage]: ...
    @property
    def usage(self) -> ShownUsage: ...
    @property
    def parent(self) -> Self | None: ...
    @property
    def children(self) -> Sequence[Self]: ...
    def walk(self) -> Iterator[Self]: ...
