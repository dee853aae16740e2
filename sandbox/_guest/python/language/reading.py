"""Reads which names a Python snippet uses and sets, and how it calls the host's functions."""

import ast
import gc
import opcode
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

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
from sandbox._guest.python.language.bytecode import code_inside
from sandbox._wire.messages import UNKNOWN

_DYNAMIC_NAMES = frozenset({
    *("exec", "eval", "globals", "locals", "vars", "dir", "__import__", "<import>"),
    *("builtins", "__main__", "importlib", "gettext", "mock", "global_enum"),
})  # fmt: skip
_DYNAMIC_ATTRIBUTES = frozenset({"modules", "f_locals", "global_enum", "mock", "getmodule"})
# With these, a call's error may be raised at a later `await`, or be returned, or be dropped.
_DEFER_ERRORS = frozenset({
    *("return_exceptions", "create_task", "ensure_future", "wait", "as_completed"),
})  # fmt: skip
_EXITS = frozenset({"finish", "exit", "quit", "sys.exit"})
_LITERALS = (str, int, float, bool, bytes, type(None))
_LITERAL_DEPTH = 20
_SETS_A_GLOBAL = opcode.opmap["STORE_GLOBAL"]
_SETS_A_MEMBER = opcode.opmap["STORE_ATTR"]


class Reader:
    """Goes through a syntax tree once. A name that is set in any scope counts as set in all.

    Each visit returns the origin of the node's value.
    """

    def __init__(self, names: Names) -> None:
        self.reading = Reading()
        self.imports: list[tuple[ast.Import | ast.ImportFrom, object]] = []
        """Each import, and its owner."""
        self._names = names
        self._owner: object = TOP
        self._function: ast.AST | None = None
        self._exits = 0
        self._origins: dict[str, int] = {}
        self._attributes: set[str] = set()
        self._generators: set[ast.AST | None] = set()
        self._may_catch_at_an_await = False

    def read(self, tree: ast.Module) -> Reading:
        self._all(tree.body)
        reading = self.reading
        reading.is_dynamic |= not (
            _DYNAMIC_NAMES.isdisjoint(reading.mentioned)
            and _DYNAMIC_ATTRIBUTES.isdisjoint(self._attributes)
        )
        reading.may_define_any = "NameError" in reading.mentioned
        functions = reading.functions.items()
        reading.functions = {name: f for name, f in functions if f not in self._generators}
        if self._may_catch_at_an_await or _DEFER_ERRORS & (self._attributes | reading.mentioned):
            reading.calls = []
            reading.functions = {
                name: f for name, f in reading.functions.items() if type(f) is ast.FunctionDef
            }
        return reading

    def _visit(self, node: Any) -> int:
        return _VISITORS.get(type(node), Reader._children)(self, node)

    def _all(self, nodes: Iterable[Any]) -> int:
        origin = 0
        for node in nodes:
            if node is not None and type(node) is not ast.Constant:
                found = _VISITORS.get(type(node), Reader._children)(self, node)
                origin = found if found > origin else origin
        return origin

    def _children(self, node: ast.AST) -> int:
        return self._all(ast.iter_child_nodes(node))

    def _branch(self, nodes: Iterable[Any], condition: int = Origin.SOURCE) -> int:
        """Visit code that may not run. If it may always exit, the code after it may not either."""
        owner, exits = self._owner, self._exits
        if condition != Origin.HOST:
            self._owner = None
        origin = self._all(nodes)
        if condition == Origin.HOST:
            self._exits = exits
        self._owner = owner if self._exits == exits else None
        return origin

    def _bind(self, name: str | None, origin: int = Origin.SOURCE) -> None:
        if name:
            self.reading.bound[name] += 1
            self._origins[name] = origin

    def _assign(self, target: ast.expr, origin: int) -> None:
        if isinstance(target, ast.Name):
            self._bind(target.id, origin)
        elif isinstance(target, ast.Tuple | ast.List):
            for each in target.elts:
                self._assign(each, origin)
        else:
            self._visit(target)

    def _use(self, name: str, line: int) -> int:
        self.reading.mentioned.add(name)
        if name in self._origins:
            return self._origins[name]
        if not name.startswith("__"):
            self.reading.uses.append(Use(name, line, self._owner))
        return self._names.origin(name)

    def visit_Name(self, node: ast.Name) -> int:
        if type(node.ctx) is not ast.Load:
            self._bind(node.id)
            return Origin.SOURCE
        self.reading.handled.add(node.id)
        return self._use(node.id, node.lineno)

    def visit_Attribute(self, node: ast.Attribute) -> int:
        self._attributes.add(node.attr)
        if type(node.ctx) is not ast.Load:
            self.reading.bound_members.add(node.attr)
        if type(node.value) is not ast.Name or node.attr.startswith("_"):
            return self._visit(node.value)
        if self._names.look_up(node.value.id):
            self.reading.uses.append(Use(f"{node.value.id}.{node.attr}", node.lineno, self._owner))
        return self._use(node.value.id, node.lineno)

    def visit_Call(self, node: ast.Call) -> int:
        function, path, reading = node.func, _path(node.func), self.reading
        is_name = isinstance(function, ast.Name)
        origin = self._use(path, node.lineno) if is_name else self._visit(function)
        self._attributes.update(keyword.arg for keyword in node.keywords if keyword.arg)
        root = path.partition(".")[0]
        if root and self._names.look_up(root):
            self._host_call(node, path)
        else:
            reading.runs.append((self._owner, path if is_name else function))
            for argument in node.args:
                if path in RUN_THEIR_ARGUMENT:
                    reading.runs.append((self._owner, _path(argument) or argument))
                # A generator that is kept in a variable may never be run.
                is_consumed = is_name and isinstance(argument, ast.GeneratorExp)
                visit = self.visit_ListComp if is_consumed else self._visit
                origin = max(origin, visit(argument))
            origin = max(origin, self._all([keyword.value for keyword in node.keywords]))
        if path in _EXITS:
            self._exit()
        return origin

    def _host_call(self, node: ast.Call, path: str) -> None:
        args = [self._literal(each) for each in node.args]
        kwargs = {keyword.arg or "": self._literal(keyword.value) for keyword in node.keywords}
        starred = [at for at, each in enumerate(node.args) if type(each) is ast.Starred]
        has_more = kwargs.pop("", None) is not None or bool(starred)
        args = args[: starred[0]] if starred else args
        self.reading.calls.append(
            SourceCall(path, node.lineno, self._owner, args, kwargs, has_more)
        )

    def _literal(self, node: ast.expr, depth: int = 0) -> Any:
        """Visit an argument of one of the host's functions, and return what is known of it."""
        if isinstance(node, ast.Constant):
            return node.value if type(node.value) in _LITERALS else UNKNOWN
        if isinstance(node, ast.Name):
            self._use(node.id, node.lineno)
            return Name(node.id)
        if depth < _LITERAL_DEPTH and isinstance(node, ast.List | ast.Tuple):
            items = [self._literal(each, depth + 1) for each in node.elts]
            return UNKNOWN if any(type(each) is ast.Starred for each in node.elts) else items
        if depth < _LITERAL_DEPTH and isinstance(node, ast.Dict):
            keys = [each and self._literal(each, depth + 1) for each in node.keys]
            values = [self._literal(each, depth + 1) for each in node.values]
            is_known = all(type(key) is str and key.isprintable() for key in keys)
            return dict(zip(keys, values, strict=True)) if is_known else UNKNOWN
        self._visit(node)
        match node:
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return -number
        return Name(path) if (path := _path(node)) else UNKNOWN

    def visit_Assign(self, node: ast.Assign) -> int:
        origin = self._visit(node.value)
        for target in node.targets:
            self._assign(target, origin)
        return origin

    def visit_NamedExpr(self, node: ast.NamedExpr) -> int:
        self._assign(node.target, origin := self._visit(node.value))
        return origin

    def visit_AnnAssign(self, node: ast.AnnAssign) -> int:
        self._assign(node.target, self._all([node.value]))
        return self._branch([node.annotation])

    def visit_AugAssign(self, node: ast.AugAssign) -> int:
        origin = self._visit(node.value)
        if not isinstance(node.target, ast.Name):
            return self._visit(node.target)
        self._origins[node.target.id] = max(origin, self._use(node.target.id, node.lineno))
        return origin

    def visit_Expr(self, node: ast.Expr) -> int:
        return self._visit(node.value)

    def visit_BinOp(self, node: ast.BinOp) -> int:
        return self._all((node.left, node.right))

    def visit_Subscript(self, node: ast.Subscript) -> int:
        return self._all((node.value, node.slice))

    def visit_If(self, node: ast.If | ast.While) -> int:
        condition = self._visit(node.test)
        match node.test:
            case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
                self._all(node.body)
            case _:
                self._branch(node.body, condition)
        return self._branch(node.orelse, condition)

    visit_While = visit_If

    def visit_IfExp(self, node: ast.IfExp) -> int:
        condition = self._visit(node.test)
        return self._branch((node.body, node.orelse), condition)

    def visit_BoolOp(self, node: ast.BoolOp) -> int:
        origin = self._visit(node.values[0])
        for value in node.values[1:]:
            origin = min(origin, self._branch([value], origin))
        return origin

    def visit_Compare(self, node: ast.Compare) -> int:
        origin = self._all((node.left, node.comparators[0]))
        return max(origin, self._branch(node.comparators[1:], origin))

    def visit_Assert(self, node: ast.Assert) -> int:
        return self._branch([node.msg], self._visit(node.test))

    def visit_Match(self, node: ast.Match) -> int:
        self._visit(node.subject)
        return self._branch(node.cases)

    def _loop_over(self, node: ast.For | ast.AsyncFor | ast.comprehension) -> int:
        """Set a loop's variables, and return the origin of the condition for running its body."""
        self._assign(node.target, Origin.HOST if self._visit(node.iter) else Origin.SOURCE)
        match node.iter:
            case ast.List([]) | ast.Tuple([]) | ast.Call(ast.Name("range"), [ast.Constant(0)]):
                return Origin.SOURCE
        return Origin.HOST

    def visit_For(self, node: ast.For | ast.AsyncFor) -> int:
        self._branch(node.body, self._loop_over(node))
        return self._branch(node.orelse)

    visit_AsyncFor = visit_For

    def visit_ListComp(self, node: Any) -> int:
        owner = self._owner
        for loop in node.generators:
            if self._loop_over(loop) != Origin.HOST:
                self._owner = None
            for test in loop.ifs:
                if self._visit(test) != Origin.HOST:
                    self._owner = None
        origin = self._all((node.key, node.value) if type(node) is ast.DictComp else [node.elt])
        self._owner = owner
        return origin

    visit_SetComp = visit_DictComp = visit_ListComp

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> int:
        return self._branch(ast.iter_child_nodes(node))

    def visit_Try(self, node: ast.Try | ast.TryStar) -> int:
        if not node.handlers:
            exits, owner = self._exits, self._owner
            self._branch(node.finalbody, Origin.HOST)
            leaves = (ast.Return, ast.Break, ast.Continue)  # each of these drops the error
            if not any(type(n) in leaves for each in node.finalbody for n in ast.walk(each)):
                return self._all(node.body)
            self._exits, self._owner = exits + 1, owner
        self._branch([*node.body, *node.handlers, *node.orelse])
        return self._all(node.finalbody if node.handlers else ())

    visit_TryStar = visit_Try

    def visit_With(self, node: ast.With | ast.AsyncWith) -> int:
        self._all(node.items)
        managers = (item.context_expr for item in node.items)
        if all(isinstance(each, ast.Call) and _path(each.func) == "open" for each in managers):
            return self._all(node.body)
        return self._branch(node.body)  # any other manager may suppress an error

    visit_AsyncWith = visit_With

    def visit_Await(self, node: ast.Await) -> int:
        self._may_catch_at_an_await |= self._owner is None and type(node.value) is not ast.Call
        return self._visit(node.value)

    def _exit(self) -> None:
        self._owner, self._exits = None, self._exits + 1

    def visit_Return(self, node: ast.stmt) -> int:
        self._children(node)
        self._exit()
        return Origin.SOURCE

    visit_Raise = visit_Break = visit_Continue = visit_Return

    def visit_Yield(self, node: ast.expr) -> int:
        self._generators.add(self._function)
        return self._children(node)

    visit_YieldFrom = visit_Yield

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> int:
        self._bind(node.name)
        if not node.decorator_list:
            self.reading.functions[node.name] = node
        self._all(node.decorator_list)
        self._branch([node.returns, *getattr(node, "type_params", ())])
        return self._function_body(node, node.body)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> int:
        return self._function_body(node, [node.body])

    def _function_body(self, node: Any, body: Iterable[ast.AST]) -> int:
        self._branch([node.args])
        outer = self._owner, self._function, self._exits
        self._owner = self._function = node
        self._all(body)
        self._owner, self._function, self._exits = outer
        return Origin.SOURCE

    def visit_ClassDef(self, node: Any) -> int:
        """This also serves the other nodes that may set a name, and whose parts may never run."""
        for field in ("name", "arg", "rest"):
            if isinstance(name := getattr(node, field, None), str):
                self._bind(name)
        return self._branch(ast.iter_child_nodes(node))

    visit_arg = visit_ExceptHandler = visit_MatchAs = visit_MatchStar = visit_ClassDef
    visit_MatchMapping = visit_TypeAlias = visit_TypeVar = visit_TypeVarTuple = visit_ClassDef
    visit_ParamSpec = visit_ClassDef

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> int:
        self.imports.append((node, self._owner))
        words = (getattr(node, "module", None) or "").split(".")
        for alias in node.names:
            words += alias.name.split(".")
            self._bind(alias.asname or alias.name.partition(".")[0])
        self._attributes.update(words)
        self.reading.is_dynamic |= "*" in words or not _DYNAMIC_NAMES.isdisjoint(words)
        return Origin.SOURCE

    visit_ImportFrom = visit_Import


_VISITORS: dict[type, Callable[[Reader, Any], int]] = {
    kind: visit
    for name, visit in vars(Reader).items()
    if name.startswith("visit_") and (kind := getattr(ast, name.removeprefix("visit_"), None))
}


def _path(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def effects_of_earlier_code(filenames: tuple[str, ...], globals: dict[str, Any]) -> Reading:
    """Find what may be set through the variables, or by the live functions from these sources.

    It looks at every object, and so is slow beside much data.
    """
    found, builtins = Reading(), globals["__builtins__"]
    ways_in = {
        id(globals),
        id(builtins),
        *(id(builtins[n]) for n in _DYNAMIC_NAMES & builtins.keys()),
    }
    found.is_dynamic = any(
        id(vars(value) if type(value) is ModuleType else value) in ways_in
        for name, value in globals.items()
        if name != "__builtins__"
    )
    filenames = (*filenames, "<string>")
    functions = (each for each in gc.get_objects() if type(each) is FunctionType)
    for outer in {f.__code__ for f in functions if f.__code__.co_filename.startswith(filenames)}:
        for code in (outer, *code_inside(outer)):
            # A name that is read counts too, which saves decoding the instructions.
            names, operations = code.co_names, code.co_code[::2]
            found.bound.update(names if _SETS_A_GLOBAL in operations else ())
            found.bound_members.update(names if _SETS_A_MEMBER in operations else ())
            found.is_dynamic |= not (_DYNAMIC_NAMES | _DYNAMIC_ATTRIBUTES).isdisjoint(names)
    return found
