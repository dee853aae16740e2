"""Reads which globals compiled Lua uses and sets, and how it calls the host's functions.

It goes through each function's instructions once, and notes what it knows of each register: a
literal, a `Name`, a function, or else only an `Origin`. A local variable keeps only the last two,
because a loop or a closure may change it.
"""

from collections.abc import Callable
from typing import Any

from sandbox._guest.lua.checking import bytecode as op
from sandbox._guest.lua.checking.bytecode import Prototype
from sandbox._guest.mistakes import (
    RUN_THEIR_ARGUMENT,
    TOP,
    Name,
    Names,
    Origin,
    Reading,
    SourceCall,
    Use,
)
from sandbox._wire.messages import UNKNOWN

_DYNAMIC_NAMES = frozenset({"_G", "load"})
_EXITS = frozenset({"finish", "error"})
_NEED_A_TABLE = frozenset({"pairs", "ipairs"})
_LITERAL_DEPTH = 20
_SOURCE, _HOST = Origin.SOURCE, Origin.HOST
_ONLY_AN_ORIGIN = frozenset({Origin, object})


def read(dump: bytes, names: Names) -> Reading:
    reading = Reading()
    _Function(op.decode(dump), reading, names, {}, [], TOP).read()
    reading.is_dynamic |= not _DYNAMIC_NAMES.isdisjoint(reading.mentioned)
    return reading


class _Function:
    """A function is known by its `identity`, which is what a register that holds it has."""

    def __init__(
        self,
        prototype: Prototype,
        reading: Reading,
        names: Names,
        origins: dict[str, Origin],
        upvalues: list[Any],
        identity: object,
    ) -> None:
        self._prototype, self._reading, self._names = prototype, reading, names
        self._constants, self._origins, self._upvalues = prototype.constants, origins, upvalues
        self._identity = identity
        self._registers: dict[int, Any] = {}
        self._set_at: dict[int, int] = {}
        """When each register was set, if it holds a value that is yet to be used."""
        self._at = self._top = 0
        self._locals = 0
        """How many of the first registers are local variables."""
        self._jumps_to: dict[int, int] = {}
        """Maps an instruction to the first that jumps forward to it."""
        self._is_reached = True
        self._reached: set[int] = set()
        self._unsure_until = 0
        self._condition: Origin | None = None
        """The origin of the test that the next jump depends on."""
        self._has_no_items = False
        """Whether the last call began a loop over `{}`."""

    def read(self) -> None:
        new_locals, jumps_to = self._prototype.new_locals, self._jumps_to
        for at, word in enumerate(self._prototype.code):
            self._at = at
            if at in jumps_to:
                self._is_reached |= at in self._reached
                self._forget(since=jumps_to[at])
            if at in new_locals:
                self._locals += new_locals[at]
                if word & 0x7F not in (op.FORPREP, op.TFORPREP):
                    self._forget(since=-1)
                self._set_at.clear()
            if step := _STEPS[word & 0x7F]:
                step(self, word >> 7 & 0xFF, word >> 16 & 0xFF, word >> 24, word)

    @property
    def _owner(self) -> object:
        return self._identity if self._is_reached and self._at >= self._unsure_until else None

    def _set(self, register: int, value: Any) -> None:
        if register < self._locals:
            self._registers[register] = self._pass_on(value)
        else:
            self._registers[register], self._set_at[register] = value, self._at

    def _forget(self, since: int) -> None:
        for register, at in self._set_at.items():
            if at > since and (since >= 0 or type(self._registers[register]) is not object):
                self._registers[register] = self._pass_on(self._registers[register])

    def _origin(self, value: Any) -> Origin:
        if type(value) is not Name:
            return value if type(value) is Origin else _SOURCE
        root = value.path.partition(".")[0]
        return self._origins[root] if root in self._origins else self._names.origin(root)

    def _pass_on(self, value: Any) -> Origin:
        """Note that a value is tested, or goes where it is no longer followed."""
        if type(value) is Name:
            self._reading.handled.add(value.path)
        elif type(value) is dict:
            return max(map(self._pass_on, value.values()), default=_SOURCE)
        return self._origin(value)

    def _take(self, register: int) -> Any:
        """Read a register for the last time, unless it is a local variable."""
        value = self._registers.get(register, _SOURCE)
        if self._set_at.pop(register, None) is not None and type(value) not in _ONLY_AN_ORIGIN:
            self._registers[register] = self._origin(value)
        return value

    def _need(self, value: Any) -> Origin:
        """Note that nil would be an error here."""
        if type(value) is Name:
            line = self._prototype.lines[self._at]
            self._reading.uses.append(Use(value.path, line, self._owner))
        return self._origin(value)

    def _operand(self, c: int, word: int) -> Any:
        return self._constants[c] if word & 0x8000 else self._take(c)

    def move(self, a: int, b: int, c: int, word: int) -> None:
        value = self._take(b)
        self._set(a, value if type(value) in _ONLY_AN_ORIGIN else self._pass_on(value))

    def load(self, a: int, b: int, c: int, word: int) -> None:
        kind, bx = word & 0x7F, word >> 15
        if kind == op.LOADK:
            self._set(a, self._constants[bx])
        elif kind in (op.LOADI, op.LOADF):
            self._set(a, (int if kind == op.LOADI else float)(bx - op.SIGNED_BX))
        elif kind == op.LOADNIL:
            for register in range(a, a + b + 1):
                self._set(register, None)
        else:  # the value of a comparison is an LFALSESKIP, which skips the LOADTRUE after it
            is_result = self._prototype.code[self._at - 1] & 0x7F == op.LFALSESKIP
            is_known = kind in (op.LOADTRUE, op.LOADFALSE) and not is_result
            self._set(a, kind == op.LOADTRUE if is_known else _SOURCE)

    def _is_globals(self, upvalue: int) -> bool:
        names = self._prototype.upvalue_names
        return not names or names[upvalue] == "_ENV"

    def _upvalue(self, index: int) -> Any:
        return self._upvalues[index] if index < len(self._upvalues) else _SOURCE

    def get_upvalue(self, a: int, b: int, c: int, word: int) -> None:
        self._reading.is_dynamic |= self._is_globals(b)
        self._set(a, self._upvalue(b))

    def set_upvalue(self, a: int, b: int, c: int, word: int) -> None:
        self._reading.is_dynamic |= self._is_globals(b)
        self._pass_on(self._take(a))

    def get_global(self, a: int, b: int, c: int, word: int) -> None:
        if self._is_globals(b) and type(name := self._constants[c]) is str:
            self._reading.mentioned.add(name)
            self._set(a, Name(name))
        else:
            self._set(a, self._origin(self._upvalue(b)))

    def set_global(self, a: int, b: int, c: int, word: int) -> None:
        name, value = self._constants[b], self._operand(c, word)
        if not self._is_globals(a):
            self._pass_on(value)
            self._reading.bound_members.add(name)
            return
        self._reading.bound[name] += 1
        self._origins[name] = self._pass_on(value)
        if type(value) is object:
            self._reading.functions[name] = value

    def get_field(self, a: int, b: int, c: int, word: int) -> None:
        kind, table = word & 0x7F, self._take(b)
        origin = self._need(table)
        key: Any = None
        if kind == op.GETTABLE:
            origin = max(origin, self._pass_on(self._take(c)))
        elif kind != op.GETI:
            key = self._constants[c] if kind == op.GETFIELD else self._operand(c, word)
        is_member = type(table) is Name and "." not in table.path and type(key) is str
        self._set(a, Name(f"{table.path}.{key}") if is_member and key.isidentifier() else origin)
        if kind == op.SELF:
            self._set(a + 1, table)

    def set_field(self, a: int, b: int, c: int, word: int) -> None:
        kind, table, value = word & 0x7F, self._registers.get(a), self._operand(c, word)
        key = self._constants[b] if kind == op.SETFIELD else b if kind == op.SETI else self._take(b)
        is_known = type(key) in (str, int)
        if type(table) is dict and is_known:
            table[key] = value
            return
        self._pass_on(value)
        self._pass_on(key)
        if type(key) is str:
            self._reading.bound_members.add(key)
        self._need(table)
        self._registers[a] = self._origin(table) if is_known else self._pass_on(table)

    def new_table(self, a: int, b: int, c: int, word: int) -> None:
        self._set(a, {})

    def set_list(self, a: int, b: int, c: int, word: int) -> None:
        table = self._registers.get(a)
        items = {c + n: self._take(a + n) for n in range(1, (b or self._top - a) + 1)}
        if type(table) is dict and b and not word & 0x8000:
            table |= items
        else:
            self._set(a, max(self._pass_on(table), self._pass_on(items)))

    def compute(self, a: int, b: int, c: int, word: int) -> None:
        kind = word & 0x7F
        if kind == op.CONCAT:
            self._set(a, max(self._need(self._take(a + n)) for n in range(b)))
        elif kind in op.ON_TWO_REGISTERS:
            self._set(a, max(self._need(self._take(b)), self._need(self._take(c))))
        else:
            self._set(a, (self._pass_on if kind == op.NOT else self._need)(self._take(b)))

    def test(self, a: int, b: int, c: int, word: int) -> None:
        kind = word & 0x7F
        note = self._need if kind in (op.LT, op.LE) or op.LTI <= kind <= op.GEI else self._pass_on
        self._condition = note(self._take(b if kind == op.TESTSET else a))
        if kind in (op.EQ, op.LT, op.LE):
            self._condition = max(self._condition, note(self._take(b)))
        elif kind == op.TESTSET:
            self._set(a, self._condition)

    def jump(self, a: int, b: int, c: int, word: int) -> None:
        condition, self._condition = self._condition, None
        self._jump_to(self._at + 1 + (word >> 7) - op.SIGNED_JUMP, condition)

    def _jump_to(self, target: int, condition: Origin | None) -> None:
        is_unsure = self._at < self._unsure_until
        if target > self._at:
            self._jumps_to.setdefault(target, self._at)
            if self._is_reached:
                self._reached.add(target)
            if is_unsure or condition not in (None, _HOST):
                self._unsure_until = max(self._unsure_until, target)
        if condition is None:
            self._is_reached = False

    def leave(self, a: int, b: int, c: int, word: int) -> None:
        if self._at < self._unsure_until:  # it may always leave here
            self._unsure_until = len(self._prototype.code)
        self._is_reached = False

    def loop(self, a: int, b: int, c: int, word: int) -> None:
        is_numeric, values = word & 0x7F == op.FORPREP, [self._take(a + n) for n in range(3)]
        is_empty = self._has_no_items and not is_numeric
        if is_numeric and all(type(each) is int for each in values):
            is_empty = (values[1] - values[0]) * values[2] < 0
        origins = [
            self._need(values[0]),
            *map(self._need if is_numeric else self._pass_on, values[1:]),
        ]
        origin = _HOST if any(origins) else _SOURCE
        end = self._at + 1 + (word >> 15)
        count = 1 if is_numeric else self._prototype.code[end] >> 24
        self._registers |= dict.fromkeys(range(a, a + 4 + count), origin)
        self._jump_to(end + is_numeric, _SOURCE if is_empty else _HOST)

    def call(self, a: int, b: int, c: int, word: int) -> None:
        function, reading = self._take(a), self._reading
        args = [self._take(register) for register in range(a + 1, a + b if b else self._top)]
        origin, owner = self._need(function), self._owner
        path = function.path if type(function) is Name else ""
        root = path.partition(".")[0]
        begins_a_loop = self._prototype.code[self._at + 1] & 0x7F == op.TFORPREP
        iterates = begins_a_loop and path in _NEED_A_TABLE and not (origin or path in reading.bound)
        self._has_no_items = iterates and args == [{}]
        if path == "require" or (root and self._names.look_up(root)):
            given = args[1:] if root != path and args[:1] == [Name(root)] else args
            literals, line = [_literal(each) for each in given], self._prototype.lines[self._at]
            reading.calls.append(SourceCall(path, line, owner, literals, {}, not b))
        elif iterates and args:
            origin = self._pass_on(args[0]) if type(args[0]) is dict else self._need(args[0])
        else:
            for callee in [function, *args] if path in RUN_THEIR_ARGUMENT else [function]:
                if type(callee) in (Name, object):
                    reading.runs.append((owner, callee.path if type(callee) is Name else callee))
            origin = max([origin, *map(self._pass_on, args)])
        if not b:
            origin = max(origin, self._origin(self._registers.get(self._top)))
        self._results(a, c, origin)
        if path in _EXITS:
            self.leave(a, b, c, word)

    def vararg(self, a: int, b: int, c: int, word: int) -> None:
        self._results(a, c, _SOURCE)

    def _results(self, first: int, c: int, origin: Origin) -> None:
        """With a `c` of 0 there may be any number of them, which the next instruction takes."""
        self._top = first
        for register in range(first, first + max(c - 1, 1)):
            self._set(register, origin)

    def closure(self, a: int, b: int, c: int, word: int) -> None:
        child, identity = self._prototype.children[word >> 15], object()
        self._set(a, identity)
        upvalues = [
            self._registers.get(index, _SOURCE) if is_register else self._upvalue(index)
            for is_register, index in child.captures
        ]
        known = [each if type(each) is object else self._pass_on(each) for each in upvalues]
        _Function(child, self._reading, self._names, self._origins, known, identity).read()


def _literal(value: Any, depth: int = 0) -> Any:
    if type(value) is dict and depth < _LITERAL_DEPTH:
        return {key: _literal(item, depth + 1) for key, item in value.items()}
    return UNKNOWN if type(value) in (Origin, object, dict) else value


_KINDS: list[tuple[Callable[[_Function, int, int, int, int], None], list[int]]] = [
    (_Function.move, [op.MOVE]),
    (_Function.load, [*range(op.LOADI, op.LOADNIL + 1)]),
    (_Function.get_upvalue, [op.GETUPVAL]),
    (_Function.set_upvalue, [op.SETUPVAL]),
    (_Function.get_global, [op.GETTABUP]),
    (_Function.set_global, [op.SETTABUP]),
    (_Function.get_field, [op.GETTABLE, op.GETI, op.GETFIELD, op.SELF]),
    (_Function.set_field, [op.SETTABLE, op.SETI, op.SETFIELD]),
    (_Function.new_table, [op.NEWTABLE]),
    (_Function.set_list, [op.SETLIST]),
    (_Function.compute, [*op.WITH_A_CONSTANT, *op.ON_TWO_REGISTERS, *range(op.UNM, op.CONCAT + 1)]),
    (_Function.test, [*range(op.EQ, op.TESTSET + 1)]),
    (_Function.jump, [op.JMP]),
    (_Function.leave, [op.RETURN, op.RETURN0, op.RETURN1]),
    (_Function.loop, [op.FORPREP, op.TFORPREP]),
    (_Function.call, [op.CALL, op.TAILCALL]),
    (_Function.vararg, [op.VARARG]),
    (_Function.closure, [op.CLOSURE]),
]
_STEPS = [next((step for step, kinds in _KINDS if kind in kinds), None) for kind in range(128)]
