"""The saved form of a session's variables."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from sandbox._wire.messages import Language


class Variables(NamedTuple):
    """A session's variables, in a form that can be stored and given to another session."""

    language: Language
    """The language of the session that they came from."""
    snapshot: bytes
    """The variables, by value. Only a guest decodes these bytes, never the host."""
    unsaved: list[str]
    """The names of the variables that the snapshot could not hold, such as connections."""
    inputs: Mapping[str, bytes] = MappingProxyType({})
    """The packed values from `Session.add_inputs`, for those that the snapshot does not hold."""
    parts: Mapping[str, bytes] = MappingProxyType({})
    """The pieces of large values that the snapshot refers to, by a hash of their bytes."""
    data_only: bool = False
    """Whether a guest is to restore only data, and name as lost all that could run as code."""
