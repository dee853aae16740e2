"""The marks that can be put on an entry of an agent's `tools`."""

from sandbox import sequential

__all__ = ["sequential"]
