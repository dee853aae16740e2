"""Checks a Lua snippet against its sandbox's globals, and finds the uses of what is withheld."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sandbox._guest import hints
from sandbox._guest.lua.checking.reading import read
from sandbox._guest.lua.errors import Errors
from sandbox._guest.mistakes import Comparison, Names, Reading
from sandbox._wire.messages import UNKNOWN, CheckCode, CodeChecked, Failure

_MAY_ADD_MODULES = re.compile(rb"package\.(path|loaded)|\.lua\b")


class LuaChecker:
    """`lua` has the functions of interpreter.lua."""

    def __init__(self, lua: Mapping[str, Any], errors: Errors, has_folder: bool) -> None:
        self._lua, self._errors, self._has_folder = lua, errors, has_folder
        self.modules: dict[str, bytes] = {}
        """The source of each of the host's modules."""

    def check(self, request: CheckCode, code: bytes) -> CodeChecked:
        dump, problem = self._lua["compile"](code)
        if not dump:
            return CodeChecked([] if request.is_quick else [self._errors.syntax_failure(problem)])
        names = Names(request, self._errors.interface, self._look_up, self._is_variable)
        reading = read(dump, names)
        if request.is_quick and not names.may_call_the_host(reading):
            return CodeChecked([])
        reading.is_dynamic |= b"_ENV" in code
        if not request.is_quick:
            self._add_effects_of_other_code(reading, names)
        refused = [*dict.fromkeys(self._refusals(reading, names, code, request.is_quick))]
        reading.uses = [use for use in reading.uses if not self._errors.withholding(use.path)]
        found = Comparison(reading, names, self._errors.undefined, has_nil=True).result()
        found.failures += [Failure("refused", message, line) for line, message in refused]
        return found

    def _look_up(self, path: str) -> str | None:
        found: bytes | None = self._lua["look_up"](*path.encode().split(b"."))
        return None if found is None else found.decode()

    def _is_variable(self, name: str) -> bool:
        return bool(self._lua["is_variable"](name.encode()))

    def _add_effects_of_other_code(self, reading: Reading, names: Names) -> None:
        """Any function or module that the snippet can reach may set globals."""
        seen, pending = set[str](), {"string", *reading.mentioned}  # strings lead to `string`
        while pending and not reading.is_dynamic:
            seen.add(name := pending.pop())
            if (dumps := self._dumps_behind(name)) is None:
                reading.is_dynamic = True
            for dump in dumps or ():
                reading.add_effects_of(other := read(dump, names))
                pending |= other.mentioned - seen

    def _dumps_behind(self, name: str) -> list[bytes] | None:
        if name in ("require", "package", "dofile", "loadfile"):
            if self._has_folder:
                return None
            dumps = (self._lua["compile"](source)[0] for source in self.modules.values())
            return list(filter(None, dumps))
        found = self._lua["dumps_behind"](name.encode())
        return None if found is None else list(found.values())

    def _refusals(
        self, reading: Reading, names: Names, code: bytes, only_sure: bool
    ) -> Iterator[tuple[int, str]]:
        """A name that the snippet defines, or tests for, is left alone."""
        if only_sure and reading.is_dynamic:
            return
        sure = reading.sure_owners()

        def counts(path: str, owner: object) -> bool:
            root, _, member = path.partition(".")
            is_provided_for = root in reading.bound or member in reading.bound_members
            is_handled = path in reading.handled or root in reading.handled
            return not (is_provided_for or is_handled) and (owner in sure or not only_sure)

        for path, line, owner in reading.uses:
            why = self._errors.withholding(path)
            if why and counts(path, owner) and names.look_up(path) is None:
                yield line, why
        if self._has_folder and _MAY_ADD_MODULES.search(code):
            return
        for path, line, owner, args, _, _ in reading.calls:
            is_literal = args and type(args[0]) is str and args[0] != UNKNOWN
            if path == "require" and is_literal and counts(path, owner):
                why = self._lua["check_require"](args[0].encode())
                if why:
                    message = hints.clipped(why.decode(errors="replace"))
                    yield line, f"{message} {names.interface.hint}".rstrip()
