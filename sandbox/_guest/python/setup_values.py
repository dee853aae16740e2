"""Keeps what the setup has defined out of snapshots, because every new guest defines it again."""

from collections.abc import Mapping, Set
from functools import partial
from typing import Any

from sandbox._guest.python.snapshot import Snapshots
from sandbox._guest.python.snapshot_writer import encode_contents
from sandbox._wire import bounds

_IMMUTABLE = (type(None), bool, int, float, str, bytes)
_MISSING = object()


class SetupValues:
    """A name of the setup's becomes a variable when a snippet rebinds it, or changes its data."""

    def __init__(self, defined: Mapping[str, Any], snapshots: Snapshots) -> None:
        self._defined = dict(defined)
        self._snapshots = snapshots
        objects = {
            f"setup {name}": value
            for name, value in sorted(defined.items())
            if type(value) not in _IMMUTABLE
        }
        for name, value in objects.items():
            snapshots.add_alias(name, value)
        self._watched = [
            (value, original)
            for value in objects.values()
            if (original := encode_contents(snapshots, value, bounds.WATCHED_SETUP_VALUE_SIZE))
        ]
        self.watched_size = sum(len(original) for _, original in self._watched)
        """How many bytes `leave_out` has to encode, to find the data that has changed."""

    def leave_out(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        # One change can cause another, because a value refers to the setup's other values by name.
        while changed := self._find_changed():
            for key in changed:
                self._snapshots.names.pop(key, None)
            self._defined = {n: v for n, v in self._defined.items() if id(v) not in changed}
            self._watched = [each for each in self._watched if id(each[0]) not in changed]
            self.watched_size = sum(len(original) for _, original in self._watched)
        return {n: v for n, v in variables.items() if self._defined.get(n, _MISSING) is not v}

    def defines_any(self, names: Set[str]) -> bool:
        return not self._defined.keys().isdisjoint(names)

    def are_all_in(self, variables: Mapping[str, Any]) -> bool:
        return self._defined.keys() <= variables.keys()

    def _find_changed(self) -> set[int]:
        encode, room = partial(encode_contents, self._snapshots), bounds.WATCHED_SETUP_VALUE_SIZE
        return {id(value) for value, original in self._watched if encode(value, room) != original}
