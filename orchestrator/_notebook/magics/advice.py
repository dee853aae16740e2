"""Words a sandbox's refusals and losses for a notebook's user, in terms of the magics' options."""

import re

from sandbox.embedding import cut

_REFUSED_IMPORT = re.compile(
    r"'(\w{1,100}(?:\.\w{1,100}){0,10})' cannot be imported in the sandbox"
)
_WITH_DATAFRAMES = ("numpy", "pandas", "pyarrow")
_NAMES_LENGTH = 2000

ON_MEMORY = "To give the sandbox more memory, add an option such as --sandbox-memory 1024."


def on_import(message: str) -> str | None:
    """If a snippet's error is a refused import, name the option that allows it."""
    if not (refused := _REFUSED_IMPORT.search(message)):
        return None
    package = refused[1].partition(".")[0]
    option = "--dataframes" if package in _WITH_DATAFRAMES else f"--import {package}"
    return f"To allow {package}, add {option} to the cell's first line."


def on_lost(names: list[str], *, by_settings: bool) -> str:
    cause = "in the change of settings" if by_settings else "with the sandbox's process"
    return f"Lost {cause}, so define them again: {_listed(names)}."


def on_reset(names: list[str]) -> str:
    return f"Too large to save, and so back to the values that -i gave them: {_listed(names)}."


def _listed(names: list[str]) -> str:
    return cut(", ".join(names), _NAMES_LENGTH)
