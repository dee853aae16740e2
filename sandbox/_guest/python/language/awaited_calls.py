"""Finds the calls whose results a snippet only awaits, so that those to the host can be put off.

`get(n)` gives its value at once, which would leave `asyncio.gather(get(1), get(2))` nothing to
overlap. So such a call becomes `<defer>(get, lambda: [asyncio.gather])(1)`. Names prove nothing, so
it is decided only at run time whether `get` is the host's and whether `gather` is asyncio's.

A call that is not found here is made at once. Its value can still be awaited or gathered, and is
refused where a timeout, a race or a cancellation would come too late.
"""

import ast
import copy
from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from itertools import takewhile

import msgspec

AWAITABLE = "<awaitable>"
DEFER = "<defer>"
DEFER_IN_MAP = "<defer in map>"
DEFER_IF_AWAITED = "<defer if awaited>"
CHECK_GATHERED = "<check gathered>"
HELPERS = AWAITABLE, DEFER, DEFER_IN_MAP, DEFER_IF_AWAITED, CHECK_GATHERED
WRAP_THE_CALL = (
    "Wrap the call in an `async def` that awaits it, such as "
    "`async def job(x): return await tool(x)`, and use `job(x)` in its place"
)


class _Shape(Enum):
    ONE = auto()
    """The expression is awaited."""
    ITEMS = auto()
    """Each of its items is awaited."""
    VALUES = auto()
    """It is a dict, and each of its values is awaited."""


_FIRST_ARGUMENTS = {
    **dict.fromkeys(("create_task", "ensure_future", "shield", "wait_for"), _Shape.ONE),
    **dict.fromkeys(("run", "run_until_complete"), _Shape.ONE),
    **dict.fromkeys(("as_completed", "wait"), _Shape.ITEMS),
}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)
_DISPLAYS = (ast.List, ast.Tuple, ast.Set, ast.Dict, *_COMPREHENSIONS)

_Takers = list[ast.expr]
"""The functions that are given a result. `await` itself adds none, since it needs no checking."""


class _Variable(msgspec.Struct):
    reads: list[ast.Name] = []
    writes: list[ast.AST] = []


def defer_awaited_calls(tree: ast.AST) -> None:
    """Rewrite the tree in place."""
    finder = _Finder(tree)
    for call, (helper, takers) in finder.find().items():
        call.func = _call(helper, call.func, [call.func, *_lazily(takers)])
    for owner, gather in finder.unpacked:
        items = owner.value if isinstance(owner, ast.Starred) else owner.args[0]
        checked = _call(CHECK_GATHERED, items, [items, *_lazily([gather])])
        if isinstance(owner, ast.Starred):
            owner.value = checked
        else:
            owner.args[0] = checked
    for node in finder.parents:
        if isinstance(node, ast.Await):
            node.value = _call(AWAITABLE, node, [node.value])
    ast.fix_missing_locations(tree)


def may_await_a_plain_call(code: str) -> bool:
    """Say whether a snippet awaits something that cannot be traced to the call that made it."""
    if "await" not in code and "asyncio" not in code:
        return False
    finder = _Finder(ast.parse(code))
    finder.find()
    return finder.has_lost_track


def _lazily(takers: _Takers) -> list[ast.expr]:
    """Return the argument that gives the takers at run time, if there are any."""
    distinct = {ast.dump(taker): copy.deepcopy(taker) for taker in takers}
    no_parameters = ast.arguments([], [], None, [], [], None, [])
    functions = ast.List([*distinct.values()], ast.Load())
    return [ast.Lambda(no_parameters, functions)] if takers else []


def _call(name: str, at: ast.AST, arguments: list[ast.expr]) -> ast.Call:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), arguments, []), at)


class _Finder:
    def __init__(self, tree: ast.AST) -> None:
        self.parents = {
            child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)
        }
        self.has_lost_track = False
        self.unpacked: list[tuple[ast.Starred | ast.Call, ast.expr]] = []
        """Each `*items` or `*list(items)` among the arguments of a `gather`, and that function."""
        self._calls: dict[ast.Call, tuple[str, _Takers]] = {}
        self._awaited_reads: dict[ast.Name, tuple[_Shape, _Takers]] = {}
        self._bindings = Counter(map(_name_bound_by, self.parents))
        self._calls_by_name: dict[str, list[ast.Call]] = defaultdict(list)
        self._task_groups = {
            node.optional_vars.id
            for node in self.parents
            if isinstance(node, ast.withitem)
            and isinstance(node.optional_vars, ast.Name)
            and isinstance(node.context_expr, ast.Call)
            and _last_name(node.context_expr.func) == "TaskGroup"
        }

    def find(self) -> dict[ast.Call, tuple[str, _Takers]]:
        for node in self.parents:
            if isinstance(node, ast.Await):
                self._mark(node.value, _Shape.ONE, [])
            elif isinstance(node, ast.Call):
                self._mark_arguments(node)
                if self._is_returned(node):
                    self._calls.setdefault(node, (DEFER_IF_AWAITED, []))
        waiting = self._variables()
        # Following one variable can show that another, which feeds it, is only awaited too.
        while len(left := [each for each in waiting if not self._follow(each)]) < len(waiting):
            waiting = left
        self.has_lost_track |= any(r in self._awaited_reads for each in left for r in each.reads)
        return self._calls

    def _is_returned(self, node: ast.AST) -> bool:
        """Say whether a lambda or a plain `def` returns this, with no `try` or `with` around it."""
        parent = self.parents[node]
        if isinstance(parent, ast.IfExp):
            return node is not parent.test and self._is_returned(parent)
        if not isinstance(parent, ast.Return):
            return isinstance(parent, ast.Lambda)
        while isinstance(parent, ast.Return | ast.If | ast.Match | ast.match_case):
            parent = self.parents[parent]
        return isinstance(parent, ast.FunctionDef)

    def _mark_arguments(self, call: ast.Call) -> None:
        name, takers = _last_name(call.func), [call.func]
        match call.func:
            case ast.Name():
                self._calls_by_name[name].append(call)
            case ast.Attribute(ast.Name(group), "create_task") if group in self._task_groups:
                takers = []  # the group may not exist yet where the call is written
        if name == "gather":
            for argument in call.args:
                self._mark(argument, _Shape.ONE, takers)
                match argument:
                    case ast.Starred(ast.Call(ast.Name("list" | "tuple" | "sorted"), [_]) as made):
                        if not isinstance(made.args[0], ast.Starred):
                            self.unpacked.append((made, call.func))
                    case ast.Starred():
                        self.unpacked.append((argument, call.func))
                if isinstance(argument, _DISPLAYS):
                    # The star is missing. `gather` can only say so if it is not given values.
                    self._mark(argument, _Shape.ITEMS, takers)
        elif name in _FIRST_ARGUMENTS and call.args:
            self._mark(call.args[0], _FIRST_ARGUMENTS[name], takers)

    def _mark(self, node: ast.expr, shape: _Shape, takers: _Takers) -> None:
        match shape, node:
            case _, ast.Name():
                self._awaited_reads[node] = shape, takers
            case _, ast.IfExp(_, body, orelse):
                self._mark(body, shape, takers)
                self._mark(orelse, shape, takers)
            case _Shape.ONE, ast.Call():
                self._calls[node] = DEFER, takers
            case _Shape.ONE, ast.Starred(items):
                self._mark(items, _Shape.ITEMS, takers)
            case _Shape.ITEMS, ast.List(items) | ast.Tuple(items) | ast.Set(items):
                for item in items:
                    self._mark(item, _Shape.ONE, takers)
            case _Shape.ITEMS, ast.ListComp(item) | ast.SetComp(item) | ast.GeneratorExp(item):
                self._mark(item, _Shape.ONE, takers)
            case _Shape.ITEMS, ast.BinOp(left, ast.Add(), right):
                self._mark(left, shape, takers)
                self._mark(right, shape, takers)
            case _Shape.ITEMS, ast.Subscript(items, ast.Slice()):
                self._mark(items, shape, takers)
            case _Shape.ITEMS, ast.Call(ast.Name("list" | "tuple"), [items]):
                self._mark(items, shape, takers)
            case _Shape.ITEMS, ast.Call(ast.Name("map")):
                self._calls[node] = DEFER_IN_MAP, takers
            case _Shape.ITEMS, ast.Call(ast.Attribute(mapping, "values"), []):
                self._mark(mapping, _Shape.VALUES, takers)
            case _Shape.VALUES, ast.DictComp(_, value):
                self._mark(value, _Shape.ONE, takers)
            case _Shape.VALUES, ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    self._mark(value, _Shape.ONE if key else shape, takers)
            case _:
                self.has_lost_track = True

    def _follow(self, variable: _Variable) -> bool:
        """Mark what is put in a variable, if all that is taken out of it is awaited."""
        uses = [self._awaited_reads[read] for read in variable.reads if read in self._awaited_reads]
        if len(shapes := {shape for shape, _ in uses}) != 1:
            return False
        shape, takers = shapes.pop(), [taker for _, takers in uses for taker in takers]
        others = [read for read in variable.reads if read not in self._awaited_reads]
        sources = [self._assigned(write, shape) for write in variable.writes]
        inputs = [source for source in sources if source]
        is_new = len(inputs) == len(sources) > 0 and all(
            given is shape and _is_new(node) for node, given in inputs
        )
        if (arguments := self._arguments_for(variable, shape)) is not None:
            inputs, is_new = arguments, True
        elif shape is _Shape.ONE and is_new and _gathered(takers):
            shape = _Shape.ITEMS  # the star is missing
            inputs = [(node, shape) for node, _ in inputs]
        if shape is not _Shape.ONE and not is_new:
            return False
        for read in others:
            if shape is _Shape.ONE or (added := self._added_by(read, shape)) is None:
                return False
            if added and arguments is not None:
                return False  # the caller may look at what is added to its collection
            inputs += added
        self.has_lost_track |= not (all(sources) and sources) and arguments is None
        for node, node_shape in inputs:
            self._mark(node, node_shape, takers)
        return True

    def _arguments_for(
        self, variable: _Variable, shape: _Shape
    ) -> list[tuple[ast.expr, _Shape]] | None:
        """Return what the snippet passes for a parameter of one of its own async functions."""
        if len(variable.writes) != 1 or not isinstance(parameter := variable.writes[0], ast.arg):
            return None
        function = self.parents[self.parents[parameter]]
        if not isinstance(function, ast.AsyncFunctionDef) or function.decorator_list:
            return None
        if self._bindings[function.name] > 1 or isinstance(self.parents[function], ast.ClassDef):
            return None
        positional = [*function.args.posonlyargs, *function.args.args]
        passed: list[tuple[ast.expr, _Shape]] = []
        for call in self._calls_by_name[function.name]:
            plain = [*takewhile(lambda each: not isinstance(each, ast.Starred), call.args)]
            if parameter is not function.args.vararg:
                given = dict(zip(positional, plain, strict=False)).get(parameter)
                keywords = [each.value for each in call.keywords if each.arg == parameter.arg]
                passed += [(each, shape) for each in ([given] if given else keywords)]
            elif shape is _Shape.ITEMS and len(plain) >= len(positional):
                passed += [(each, _Shape.ONE) for each in call.args[len(positional) :]]
        return passed

    def _assigned(self, write: ast.AST, shape: _Shape) -> tuple[ast.expr, _Shape] | None:
        """Return the expression that gives a variable its value, if that is plain to see."""
        match parent := self.parents[write]:
            case ast.Assign([_], value) | ast.AnnAssign(value=ast.expr() as value):
                return value, shape
            case ast.AugAssign(_, ast.Add(), value) if shape is _Shape.ITEMS:
                return value, shape
            case ast.For(_, items) | ast.comprehension(_, items) if shape is _Shape.ONE:
                return items, _Shape.ITEMS
            case ast.Tuple(targets):
                match self.parents[parent]:
                    case ast.Assign([_], ast.Tuple(values)) if len(values) == len(targets):
                        if not any(isinstance(each, ast.Starred) for each in (*targets, *values)):
                            return values[targets.index(write)], shape  # type: ignore[arg-type]
        return None

    def _added_by(self, read: ast.Name, shape: _Shape) -> list[tuple[ast.expr, _Shape]] | None:
        """Return what this use adds to a collection, or `None` if it may look at the contents."""
        parent = self.parents[read]
        outer, is_dict = self.parents.get(parent), shape is _Shape.VALUES
        match parent, outer:
            case ast.Attribute(_, "append" | "add"), ast.Call(func, [item]) if func is parent:
                return [(item, _Shape.ONE)]
            case ast.Attribute(_, "extend"), ast.Call(func, [items]) if func is parent:
                return [(items, _Shape.ITEMS)]
            case ast.Subscript(owner), ast.Assign([target], value) if is_dict and target is parent:
                return [(value, _Shape.ONE)] if owner is read else None
            case ast.Attribute(_, "clear" | "keys") | ast.Call(ast.Name("len")), _:
                return []
            case ast.If() | ast.While() | ast.UnaryOp(ast.Not()), _:
                return []
            case ast.IfExp(test), _ if test is read:
                return []
            case ast.Call(ast.Name("zip" | "list")) | ast.For() | ast.comprehension(), _ if is_dict:
                return []
        return None

    def _variables(self) -> list[_Variable]:
        if not self._awaited_reads:
            return []
        writes: list[tuple[str, ast.AST]] = []
        declared: set[tuple[ast.AST, str]] = set()
        for node in self.parents:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                writes.append((node.id, node))
            elif isinstance(node, ast.arg):
                writes.append((node.arg, node))
            elif isinstance(node, ast.Global | ast.Nonlocal):
                declared.update((next(self._scopes(node)), name) for name in node.names)
        bound = {(next(self._scopes(node)), name) for name, node in writes} - declared
        variables: dict[tuple[ast.AST, str], _Variable] = defaultdict(_Variable)

        def variable_at(node: ast.AST, name: str) -> _Variable:
            *inner, module = self._scopes(node)
            return variables[next((s for s in inner if (s, name) in bound), module), name]

        for name, node in writes:
            variable_at(node, name).writes.append(node)
        for node in self.parents:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                variable_at(node, node.id).reads.append(node)
        # A class's variables are read as attributes, which are not followed.
        return [each for key, each in variables.items() if not isinstance(key[0], ast.ClassDef)]

    def _scopes(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the scopes around a node, from the innermost to the root of the tree."""
        is_default = False
        while parent := self.parents.get(node):
            if isinstance(parent, ast.arguments):
                is_default = not isinstance(node, ast.arg)
            elif isinstance(parent, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)):
                if not is_default:
                    yield parent
                is_default = False
            node = parent
        yield node


def _last_name(node: ast.expr) -> str:
    """Return the last part of a dotted name, or "" for any other expression."""
    if isinstance(node, ast.Attribute):
        return _last_name(node.value) and node.attr
    return node.id if isinstance(node, ast.Name) else ""


def _name_bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name):
            return name
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.alias(name, other_name):
            return other_name or name
    return None


def _gathered(takers: _Takers) -> bool:
    return any(_last_name(taker) == "gather" for taker in takers)


def _is_new(node: ast.expr) -> bool:
    """Say whether this makes a collection, which no other variable can refer to yet."""
    match node:
        case ast.Call(ast.Name("list" | "tuple" | "set" | "dict" | "map")):
            return True
        case ast.BinOp(_, ast.Add()) | ast.Subscript(_, ast.Slice()):
            return True
    return isinstance(node, _DISPLAYS)
