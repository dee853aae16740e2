"""Saves a function's code as bytecode, with its source for a guest that has another Python."""

import ast
import io
import linecache
import marshal
import weakref
from collections.abc import Iterator
from importlib.util import MAGIC_NUMBER
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from sandbox._guest.python.language.policy import FUTURE_FLAGS, Policy
from sandbox._guest.python.stored import Reduction, Unsavable, stored

_Fragment: TypeAlias = tuple[int, int, str]
"""The line, the column and the text of a function or a class that is inside no other."""
_WHOLE_LINES = -1
"""The column of a fragment that is a statement."""
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_EXPRESSIONS = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class _Origin(NamedTuple):
    filename: str
    name: str
    line: int
    span: tuple[int | None, ...]
    """The position of its longest expression, which tells two lambdas on one line apart."""
    flags: int
    fragments: tuple[_Fragment, ...]


class _Source:
    """A snippet's text. Only the fragments that hold a saved function go into a snapshot."""

    def __init__(self, text: str, fragments: tuple[_Fragment, ...] | None = None) -> None:
        self._text, self._fragments = text, fragments

    def around(self, line: int) -> tuple[_Fragment, ...]:
        if self._fragments is None:
            lines = [each.encode() for each in io.StringIO(self._text, newline=None)]
            nodes = _outermost(ast.parse(self._text))
            self._text, self._fragments = "", tuple(_fragment(node, lines) for node in nodes)
        return tuple(f for f in self._fragments if f[0] <= line <= f[0] + f[2].count("\n"))


_sources: dict[int, _Source] = {}
_reductions: dict[int, Reduction] = {}
"""Both are by the id of a code object, for as long as that lives."""


def note_source(code: CodeType, text: str) -> None:
    """Remember the text from which the functions inside some code were compiled."""
    if CodeType in map(type, code.co_consts):
        source = _Source(text)
        for inner in code_inside(code):
            _remember(_sources, inner, source)


def reduce_code(code: CodeType) -> Reduction:
    if id(code) not in _reductions:
        origin = None
        if source := _sources.get(id(code)):
            line, flags = code.co_firstlineno, code.co_flags & FUTURE_FLAGS
            origin = code.co_filename, code.co_name, line, _span(code), flags, source.around(line)
        saved = MAGIC_NUMBER, marshal.dumps(code), origin, not source and _is_generated(code)
        _remember(_reductions, code, (_code, saved))
    return _reductions[id(code)]


def _is_generated(code: CodeType) -> bool:
    """Say whether the standard library makes this code for a dataclass or a named tuple."""
    if code.co_filename == "<string>":
        return code.co_qualname.startswith("__create_fn__") or code.co_varnames[:1] == ("_cls",)
    return code.co_qualname.startswith(("namedtuple.", "_recursive_repr.", "recursive_repr."))


def _placeholder(*args: object, **kwargs: object) -> None:
    raise RuntimeError("another version of Python made this function: take it from its class again")


def is_placeholder(member: object) -> bool:
    function = member.__func__ if isinstance(member, classmethod | staticmethod) else member
    return type(function) is FunctionType and function.__code__ is _placeholder.__code__


@stored
def _code(
    magic: bytes, bytecode: bytes, saved: tuple[Any, ...] | None, is_generated: bool
) -> CodeType:
    origin = _Origin(*saved) if saved else None
    if magic == MAGIC_NUMBER:
        code: CodeType = marshal.loads(bytecode)
    elif origin:
        code = _compiled_again(origin)
    elif is_generated:
        return _placeholder.__code__
    else:
        raise Unsavable
    if origin:
        source = _Source("", origin.fragments)
        for each in (code, *code_inside(code)):
            _remember(_sources, each, source)
        _publish(origin)
    return code


def _remember(table: dict[int, Any], code: CodeType, value: object) -> None:
    table[id(code)] = value
    weakref.finalize(code, table.pop, id(code), None).atexit = False


def code_inside(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield constant
            yield from code_inside(constant)


def _outermost(tree: ast.AST) -> Iterator[Any]:
    pending = [tree]
    for node in pending:
        if isinstance(node, _DEFINITIONS + _EXPRESSIONS):
            yield node
        else:
            pending += ast.iter_child_nodes(node)


def _fragment(node: Any, lines: list[bytes]) -> _Fragment:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    text = b"".join(lines[first - 1 : node.end_lineno])
    end = len(text) - len(lines[node.end_lineno - 1]) + node.end_col_offset
    if isinstance(node, _DEFINITIONS):
        return first, _WHOLE_LINES, text[:end].decode()
    return first, node.col_offset, text[node.col_offset : end].decode()


def _span(code: CodeType) -> tuple[int | None, ...]:
    def length(span: tuple[int | None, ...]) -> tuple[int, int]:
        first, last, start, end = (each or 0 for each in span)
        return last - first, end - start

    return max(code.co_positions(), key=length)


def _compiled_again(origin: _Origin) -> CodeType:
    found = [
        code
        for fragment in origin.fragments
        for code in code_inside(_compile(fragment, origin))
        if (code.co_name, code.co_firstlineno) == (origin.name, origin.line)
    ]
    if len(found) > 1:
        found = [code for code in found if _span(code) == origin.span]
    if len(found) != 1:
        raise Unsavable
    return found[0]


def _compile(fragment: _Fragment, origin: _Origin) -> CodeType:
    """Compile a fragment at the line and the column that it had."""
    line, column, text = fragment
    if column != _WHOLE_LINES:
        text = f"(\n{' ' * column}{text})"
    else:
        text = f"if 1:\n{text}" if text[0].isspace() else f"\n{text}"
    tree = ast.increment_lineno(ast.parse(text), line - 2)
    for wrapper in ast.walk(tree):
        if getattr(wrapper, "lineno", 1) < 1:  # it is on the line that was put in front
            vars(wrapper).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    flags = origin.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code: CodeType = compile(Policy().visit(tree), origin.filename, "exec", flags, True)
    return code


def _publish(origin: _Origin) -> None:
    """Let `traceback` and `inspect` read the source of a function that has been restored."""
    entry: Any = linecache.cache.setdefault(origin.filename, (0, None, [], origin.filename))
    lines = entry[2]
    for first, column, text in origin.fragments:
        for number, line in enumerate((" " * column + text).split("\n"), first):
            lines += ["\n"] * (number - len(lines))
            lines[number - 1] = line + "\n"
