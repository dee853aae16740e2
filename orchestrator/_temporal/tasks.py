"""Converts a task to plain data that can be sent to a worker, and back."""

import functools
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import ConfigDict, TypeAdapter

from orchestrator._records.text import is_media
from orchestrator._spec.reading.agent_spec import Arguments, Target

# The deepest place for media is an item of a list, in a map that is a contract's one positional
# argument.
_DEEPEST_MEDIA = 3


@dataclass(frozen=True)
class StoredTask:
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    media: list[tuple[list[Any], dict[str, Any]]] = field(default_factory=list)
    """The media items that were taken out of `args`, each as its path there and its JSON."""

    @classmethod
    def of(cls, task: Any) -> Self:
        return cls(*task.written) if isinstance(task, Arguments) else cls([task])

    @classmethod
    def from_the_host(cls, task: Any) -> Self:
        """Convert a task that the host program gave. Only such a task can contain media."""
        media: list[tuple[list[Any], dict[str, Any]]] = []

        def stripped(value: Any, path: list[Any]) -> Any:
            if is_media(value):
                media.append((path, _media().dump_python(value, mode="json")))
                return None
            if len(path) < _DEEPEST_MEDIA and type(value) is dict:
                return {key: stripped(item, [*path, key]) for key, item in value.items()}
            if len(path) < _DEEPEST_MEDIA and type(value) is list:
                return [stripped(item, [*path, index]) for index, item in enumerate(value)]
            return value

        return cls(stripped(cls.of(task).args, []), {}, media)

    def for_(self, target: Target) -> Any:
        """Rebuild the task for the agent that is to run it.

        A contract checks its arguments again, and raises `TypeError` if they do not match.
        """
        for (*path, last), data in self.media:
            holder = functools.reduce(lambda value, key: value[key], path, self.args)
            holder[last] = _media().validate_python(data)
        return target.bind(self.args, self.kwargs) if target.contract else self.args[0]


@functools.cache
def _media() -> TypeAdapter[Any]:
    from pydantic_ai.messages import MultiModalContent  # imported late: it loads slowly

    as_base64 = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    return TypeAdapter(MultiModalContent, config=as_base64)
