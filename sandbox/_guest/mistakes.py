"""Compares what a snippet's source uses with what its sandbox has, in either language.

Each language reads its source into a `Reading`. Whatever the reading is not sure of is left for the
run to find. The arguments of calls are judged by the host, which alone knows how it binds them.
"""

from collections import Counter
from collections.abc import Callable, Collection
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import msgspec

from sandbox._guest import hints
from sandbox._wire import bounds
from sandbox._wire.messages import UNKNOWN, CheckCode, CodeChecked, Failure, Interface, WrittenCall
from sandbox._wire.text import sendable

RUN_THEIR_ARGUMENT = ("parallel_map", "parallel_find")
OTHER = ""
LookUp: TypeAlias = Callable[[str], str | None]
"""Takes a global's name, or `Namespace.member`, and says what that holds now.

It gives the host's name for the value, `OTHER` for any other value, or `None` if there is none.
"""


class Origin(IntEnum):
    """What a value depends on. A branch is checked only if its condition comes from the host.

    Any other condition may be one that the author knows to be false.
    """

    SOURCE = 0
    VARIABLE = 1
    """A variable that the sandbox already has. The items of a loop over one count as `HOST`."""
    HOST = 2


class Name(NamedTuple):
    """A global, or `global.member`."""

    path: str


class Use(NamedTuple):
    """A place that fails unless `path` has a value."""

    path: str
    line: int
    owner: object
    """The function that it is in, `TOP`, or `None` if it may never run or may be caught."""


class SourceCall(NamedTuple):
    path: str
    line: int
    owner: object
    args: list[Any]
    """Literals, in which a `Name` or `UNKNOWN` may stand for any part."""
    kwargs: dict[str, Any]
    has_more: bool


TOP = object()


class Reading(msgspec.Struct):
    uses: list[Use] = []
    calls: list[SourceCall] = []
    mentioned: set[str] = set()
    bound: Counter[str] = msgspec.field(default_factory=Counter)
    """How many times the code gives each name a value, in any branch."""
    bound_members: set[str] = set()
    """The fields that it sets, in any object."""
    handled: set[str] = set()
    """The paths whose values it tests or passes on, and so may guard against or change."""
    functions: dict[str, object] = {}
    """The functions that it defines, by name."""
    runs: list[tuple[object, object]] = []
    """Pairs of an owner and a function that it calls, which may be given by its name."""
    is_dynamic: bool = False
    """Whether it can set globals in a way that its source does not show."""
    may_define_any: bool = False
    """Whether any name that the sandbox lacks may be one that the code provides for."""

    def add_effects_of(self, other: "Reading") -> None:
        """Allow for other code that this code may run."""
        self.bound += other.bound
        self.bound_members |= other.bound_members
        self.is_dynamic |= other.is_dynamic

    def sure_owners(self) -> set[object]:
        """A function that the snippet only defines may rely on what a later snippet defines."""
        callees: dict[object, list[object]] = {}
        for owner, callee in self.runs:
            if isinstance(callee, str):
                callee = self.functions.get(callee) if self.bound[callee] == 1 else None
            if callee is not None:
                callees.setdefault(owner, []).append(callee)
        found, pending = {TOP}, [TOP]
        while pending:
            new = set(callees.get(pending.pop(), ())) - found
            found |= new
            pending += new
        return found


class Names:
    """A sandbox's globals, as they will be when the snippet starts."""

    def __init__(
        self,
        request: CheckCode,
        interface: Interface,
        look_up: LookUp,
        is_variable: Callable[[str], bool],
    ) -> None:
        self.interface = interface
        self._inputs = frozenset(request.inputs)
        self._harmless: Collection[str] = request.harmless
        self._look_up, self._is_variable = look_up, is_variable
        self._found: dict[str, str | None] = {}

    def look_up(self, path: str) -> str | None:
        if path not in self._found:
            self._found[path] = OTHER if path in self._inputs else self._look_up(path)
        return self._found[path]

    def origin(self, name: str) -> Origin:
        if self.look_up(name):
            return Origin.HOST
        is_variable = name in self._inputs or self._is_variable(name)
        return Origin.VARIABLE if is_variable else Origin.SOURCE

    def may_call_the_host(self, reading: Reading) -> bool:
        """Whether the code names a function of the host's, or calls one of an earlier snippet's."""
        return any(
            self.look_up(name) and name not in self._harmless for name in reading.mentioned
        ) or any(
            isinstance(callee, str) and self._is_variable(callee) for _, callee in reading.runs
        )


class Comparison:
    """`undefined` words the error for a name. With `has_nil`, reading such a name gives nil."""

    def __init__(
        self, reading: Reading, names: Names, undefined: Callable[[str], str], *, has_nil: bool
    ) -> None:
        self._reading, self._names, self._undefined = reading, names, undefined
        self._has_nil = has_nil
        self._namespaces = names.interface.namespaces

    def result(self) -> CodeChecked:
        reading, found = self._reading, CodeChecked([])
        if reading.is_dynamic:
            return found
        sure, seen = reading.sure_owners(), set[tuple[str, int]]()
        for path, line, owner in reading.uses:
            if owner in sure and (path, line) not in seen:
                seen.add((path, line))
                if len(found.failures) < bounds.CHECKED_ERRORS and (why := self._absence(path)):
                    found.failures.append(Failure("mistake", hints.clipped(why), line))
        for call in reading.calls:
            if call.owner in sure and (name := self._host_name(call.path)):
                self._add_call(name, call, found)
        return found

    def _add_call(self, name: str, call: SourceCall, found: CodeChecked) -> None:
        if name in self._namespaces:
            problem = f"{name} is not a function. {hints.usage(name, self._names.interface)}"
            found.failures.append(Failure("mistake", problem, call.line))
        elif len(found.calls) < bounds.CHECKED_CALLS:
            nils: list[str] = []
            args = [self._plain(each, nils) for each in call.args]
            kwargs = {key: self._plain(each, nils) for key, each in call.kwargs.items()}
            found.calls.append(WrittenCall(name, args, kwargs, call.line, call.has_more, nils))

    def _host_name(self, path: str) -> str | None:
        """Return what `look_up` will say when the code gets there, or `OTHER` if that is unsure."""
        reading, look_up = self._reading, self._names.look_up
        root, _, member = path.partition(".")
        if root in reading.bound:
            return OTHER
        if not member:
            return look_up(root)
        may_change = member in reading.bound_members or root in reading.handled
        return OTHER if may_change or look_up(root) not in self._namespaces else look_up(path)

    def _is_absent(self, path: str) -> bool:
        reading = self._reading
        if self._host_name(path) is not None or (self._has_nil and path in reading.handled):
            return False
        return "." in path or not reading.may_define_any

    def _absence(self, path: str) -> str | None:
        if not self._is_absent(path):
            return None
        root, _, member = path.partition(".")
        if not member:
            return self._undefined(root)
        name, interface = self._names.look_up(root) or root, self._names.interface
        members = (each for each in interface.functions if each.startswith(f"{name}."))
        suggestion = hints.nearest(member, members)
        return f"{name} has no '{member}'.{suggestion} {hints.usage(name, interface)}"

    def _plain(self, value: Any, nils: list[str]) -> Any:
        """Put a literal in the form in which a call would send it. `nils` gets its absent names."""
        if type(value) is Name:
            if self._has_nil and self._is_absent(value.path):
                nils.append(value.path)
                return None
            return self._host_name(value.path) or UNKNOWN
        if type(value) is list:
            return [self._plain(item, nils) for item in value]
        if type(value) is not dict:
            return value if _is_portable(value) else UNKNOWN
        entries = {key: self._plain(item, nils) for key, item in value.items()}
        if not self._has_nil:
            return entries
        entries = {key: item for key, item in entries.items() if item is not None}
        positions = range(1, len(entries) + 1)
        return [entries[n] for n in positions] if entries.keys() == set(positions) else entries


def _is_portable(scalar: object) -> bool:
    """Large integers and lone surrogates need the encoding of values, which messages lack."""
    if type(scalar) is str:
        return scalar.isascii() or sendable(scalar) == scalar
    return type(scalar) is not int or -(2**63) <= scalar < 2**63
