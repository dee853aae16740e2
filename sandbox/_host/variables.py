from typing import NamedTuple

from sandbox._wire.messages import Language


class Variables(NamedTuple):
    """What is left of a sandbox without its process."""

    language: Language
    snapshot: bytes
    """Only a worker decodes it."""
    unsaved: list[str]
    """The names of the variables that are not in it."""
