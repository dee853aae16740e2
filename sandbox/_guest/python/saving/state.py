"""All that a Python snapshot holds: the variables, the imports, and some of the modules' state."""

import decimal
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox._guest.python.language.imports import Importer
from sandbox._guest.python.saving import folder_modules
from sandbox._guest.python.saving.definitions import MAIN, Definitions, Key, name_of
from sandbox._guest.python.saving.reader import read_variables
from sandbox._guest.python.saving.writer import VariableWriter
from sandbox._guest.python.stdlib.randomness import Randomness
from sandbox._guest.snapshots import Contents, PieceReader, PieceWriter
from sandbox._wire.forking import GuestConfig

_DECIMAL_CONTEXT = ("decimal", "getcontext()")


class PythonState:
    def __init__(
        self,
        definitions: Definitions,
        importer: Importer,
        randomness: Randomness,
        config: GuestConfig,
    ) -> None:
        self._definitions = definitions
        self._importer = importer
        self._randomness = randomness
        self._config = config
        self._writer = VariableWriter(definitions)

    def save(self, pieces: PieceWriter, *, in_reply: bool) -> Contents:
        imported = list(self._importer.imported)
        extras: dict[Key, Any] = (
            {_DECIMAL_CONTEXT: decimal.getcontext()} if "decimal" in imported else {}
        )
        extras |= folder_modules.globals_of(self._importer.folder)
        contents = self._writer.save(pieces, extras, in_reply=in_reply)
        generators, lost = self._randomness.save(may_have_drawn=bool(imported))
        folder, finder = ".", self._importer.folder.finder
        if finder and imported:
            with suppress(OSError):  # it has been removed
                folder = os.path.relpath(Path.cwd(), finder.root)
        index = [contents.index, imported, generators, folder]
        if imported or self._importer.folder.loaded:
            index += folder_modules.describe(self._importer.folder, contents.lost)
        has_dataframes = contents.has_dataframes and self._config.dataframes
        return Contents(index, contents.kept, contents.lost + lost, has_dataframes)

    def restore(
        self, index: list[Any], read: PieceReader, *, data_only: bool, only: list[str] | None
    ) -> list[str]:
        saved, imported, generators, folder, *described = index
        modules, described = self._importer.folder, [] if data_only else described
        for name in () if data_only or only is not None else imported:
            with suppress(BaseException):  # a variable that needs the module is then lost
                self._importer.module(name)
        for description in described:
            folder_modules.add_empty_modules(modules, description)
        variables, lost = read_variables(self._definitions, saved, read, data_only=data_only)
        for module, name in [key for key in variables if key[0] in modules.loaded]:
            vars(modules.loaded[module].module)[name] = variables.pop((module, name))
        for description in described:
            lost += folder_modules.forget_inexact_modules(modules, description, lost)
        if only is not None:
            self._definitions.scopes[MAIN].update(
                {name: variables[MAIN, name] for name in only if (MAIN, name) in variables}
            )
            return lost
        for key, value in variables.items():
            if key == _DECIMAL_CONTEXT:
                decimal.setcontext(value)
            elif key[0] in self._definitions.scopes:
                self._definitions.scopes[key[0]][key[1]] = value
            else:
                lost.append(name_of(key))
        self._randomness.restore(generators)
        if folder != "." and modules.finder and not data_only:
            try:
                (current := modules.finder.root / folder).mkdir(parents=True, exist_ok=True)
                os.chdir(current)
            except OSError:
                lost.append("os.getcwd()")
        return lost
