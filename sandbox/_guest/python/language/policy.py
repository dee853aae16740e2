"""The RestrictedPython policy, which allows ordinary code and refuses access to Python's internals.

The stock policy guards every attribute, item and loop, to protect the host objects that a snippet
is given. No host object ever enters a guest, so this policy drops those guards. It keeps the
allow-list of syntax, so that a construct from a newer Python is refused until it has been reviewed.
"""

import __future__

import ast
import functools
from types import CodeType
from typing import Any, NoReturn

from RestrictedPython.transformer import INSPECT_ATTRIBUTES, RestrictingNodeTransformer

from sandbox._guest.python.language.awaited_calls import HELPERS, defer_awaited_calls

# The names of the built-ins that the policy inserts. They are not valid identifiers, so a
# snippet's own code cannot refer to them.
STOP_IF_HALTED = "<stop if halted>"
GETATTR = "<getattr>"
IMPORT = "<import>"
INSERTED_NAMES = frozenset({STOP_IF_HALTED, GETATTR, IMPORT, *HELPERS})
VALUE = "<value>"
FUTURE_FLAGS: int = __future__.annotations.compiler_flag | __future__.barry_as_FLUFL.compiler_flag

# Ordinary code uses these to name its caller, or the line of an error.
_DESCRIBING_THE_STACK = {"f_back", "f_code", "f_locals", "tb_next"}
INTERNAL_ATTRIBUTES = (INSPECT_ATTRIBUTES - _DESCRIBING_THE_STACK) | {
    *("__globals__", "__builtins__", "__code__", "__loader__", "__spec__"),
    *("__subclasses__", "__self__", "__getattribute__"),
}
# Whether these lead into the interpreter depends on the object, so `getattr` decides.
_CHECKED_WHEN_READ = {"__dict__", "__subclasses__", "__self__", "__getattribute__"}
# These may be read on the way to an ordinary attribute, as in `f.__code__.co_argcount`.
_STEPS = {"__code__", "tb_frame", "gi_code", "gi_frame"}
_ORDINARY = (
    *("AsyncFunctionDef", "AsyncFor"),
    *("Call", "Subscript", "Assign", "AugAssign", "AnnAssign", "For", "Expr", "BinOp"),
    *("comprehension", "FunctionDef", "Lambda", "ClassDef", "Nonlocal"),
    *("Match", "match_case", "MatchValue", "MatchSingleton", "MatchSequence", "MatchMapping"),
    *("MatchStar", "MatchAs", "MatchOr", "TypeAlias", "TypeVar", "TypeVarTuple", "ParamSpec"),
)
_LEAVES = ("Constant", "Load", "Store", *(kind.__name__ for kind in ast.operator.__subclasses__()))


class Refusal(Exception):
    """The sandbox does not allow what the snippet tried."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def internal_attribute_message(name: str) -> str:
    return (
        f"'{name}' reaches into the interpreter, which the sandbox does not allow. "
        "Use ordinary attributes, type() and isinstance()."
    )


class Policy(RestrictingNodeTransformer):
    _may_await = False

    def visit(self, node: ast.AST) -> Any:
        return _visitor_of(type(node).__name__)(self, node)

    def error(self, node: ast.AST, info: str) -> NoReturn:
        raise Refusal(info, getattr(node, "lineno", None))

    def visit_Module(self, node: Any) -> Any:
        self.node_contents_visit(node)
        if self._may_await:
            defer_awaited_calls(node)
        return node

    visit_Expression = visit_Interactive = visit_Module

    def visit_Await(self, node: ast.Await) -> ast.AST:
        self._may_await = True
        return self.node_contents_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        is_read = isinstance(node.ctx, ast.Load)
        if is_read and node.attr in _CHECKED_WHEN_READ:
            name = ast.copy_location(ast.Constant(node.attr), node)
            return _call(GETATTR, node, self.visit(node.value), name)
        self._check(node, node.attr)
        if is_read and isinstance(node.value, ast.Attribute) and node.value.attr in _STEPS:
            node.value.value = self.visit(node.value.value)
        else:
            node.value = self.visit(node.value)
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in INTERNAL_ATTRIBUTES and isinstance(node.ctx, ast.Load):
            self._check(node, node.id)
        if node.id == "__import__" and isinstance(node.ctx, ast.Load):
            node.id = IMPORT  # the built-in of that name also serves C code, and checks less
        elif node.id == "asyncio":
            self._may_await = True
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        self._check(node, *(alias.name for alias in node.names))
        self._may_await |= node.module == "asyncio"
        return node

    def visit_Import(self, node: ast.Import) -> ast.AST:
        self._may_await |= any(alias.name == "asyncio" and alias.asname for alias in node.names)
        return node

    def visit_MatchClass(self, node: ast.MatchClass) -> ast.AST:
        self._check(node, *node.kwd_attrs)
        return self.node_contents_visit(node)

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.node_contents_visit(node).body.insert(0, _stop_if_halted(node))
        return node

    def visit_Try(self, node: Any) -> Any:
        if self.node_contents_visit(node).finalbody:
            node.finalbody.insert(0, _stop_if_halted(node))
        return node

    visit_TryStar = visit_Try

    def visit_With(self, node: ast.With | ast.AsyncWith) -> list[ast.stmt]:
        return [self.node_contents_visit(node), _stop_if_halted(node)]

    visit_AsyncWith = visit_With

    def _check(self, node: ast.AST, *attributes: str) -> None:
        for name in INTERNAL_ATTRIBUTES.intersection(attributes):
            self.error(node, internal_attribute_message(name))


@functools.cache
def _visitor_of(kind: str) -> Any:
    if kind in _ORDINARY:
        return ast.NodeTransformer.generic_visit
    if kind in _LEAVES:
        return lambda policy, node: node
    return getattr(Policy, f"visit_{kind}", Policy.generic_visit)


def compile_snippet(code: str, filename: str) -> CodeType:
    """The result leaves a final expression's value in the global `VALUE`.

    Code that awaits at its top level gives a coroutine, so use `runs.evaluate` on it.
    """
    module: Any = compile(code, filename, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    last = module.body[-1] if module.body else None
    Policy().visit(module)
    if isinstance(last, ast.Expr):
        target = ast.Name(VALUE, ast.Store())
        module.body[-1] = assignment = ast.Assign([target], last.value)
        for node in (target, assignment):
            node.lineno, node.col_offset = last.lineno, last.col_offset
    compiled: CodeType = compile(module, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    return compiled


def _call(name: str, at: ast.AST, *args: ast.expr) -> ast.Call:
    function = ast.copy_location(ast.Name(name, ast.Load()), at)
    return ast.copy_location(ast.Call(function, list(args), []), at)


def _stop_if_halted(at: ast.AST) -> ast.stmt:
    """Build a statement that raises `Halted` again if the host has ended the snippet.

    The policy inserts it wherever a snippet could catch or suppress that exception.
    """
    return ast.copy_location(ast.Expr(_call(STOP_IF_HALTED, at)), at)
