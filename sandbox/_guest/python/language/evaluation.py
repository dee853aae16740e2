"""The `eval`, `exec` and `compile` of snippets, which apply the same policy as to a snippet."""

import ast
import builtins
import copy
import sys
from collections.abc import Callable
from functools import wraps
from types import CodeType, FrameType, ModuleType
from typing import Any

from sandbox._guest.python.language.bytecode import code_inside, note_source
from sandbox._guest.python.language.policy import FUTURE_FLAGS, INSERTED_NAMES, Policy, Refusal
from sandbox._guest.python.script import publish_source


def evaluators(snippet_builtins: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    return {
        "compile": _checked_compile,
        "eval": _checked(builtins.eval, snippet_builtins),
        "exec": _checked(builtins.exec, snippet_builtins),
    }


@wraps(compile)
def _checked_compile(
    source: Any,
    filename: Any,
    mode: str,
    flags: int = 0,
    dont_inherit: bool = False,
    optimize: int = -1,
    **options: Any,
) -> Any:
    if not dont_inherit:
        flags |= _future_flags(sys._getframe(1))
    if flags & ast.PyCF_ONLY_AST:
        return compile(source, filename, mode, flags, True, optimize, **options)
    return _compile(source, filename, mode, flags, optimize)


def compile_module(source: str, filename: str, description: str) -> CodeType:
    publish_source(filename, source)
    try:
        return _compile(source, filename, "exec", 0)
    except Refusal as refusal:
        raise Refusal(f"line {refusal.line} of the {description}: {refusal}") from None


def _compile(source: Any, filename: Any, mode: str, flags: int, optimize: int = -1) -> CodeType:
    if isinstance(source, ast.AST):
        tree: Any = copy.deepcopy(source)  # the policy changes the tree that it visits
    else:
        tree = compile(source, filename, mode, flags | ast.PyCF_ONLY_AST, True)
    code: CodeType = compile(Policy().visit(tree), filename, mode, flags, True, optimize)
    if isinstance(source, str):
        note_source(code, source)
    return code


def _checked(run: Callable[..., Any], snippet_builtins: dict[str, Any]) -> Callable[..., Any]:
    @wraps(run)
    def checked(source: Any, /, globals: Any = None, locals: Any = None, **options: Any) -> Any:
        caller = sys._getframe(1)
        if globals is None:
            globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
        if isinstance(source, str | bytes | bytearray):
            if run is builtins.eval:
                source = source.lstrip(" \t") if isinstance(source, str) else source.lstrip(b" \t")
            source = _compile(source, "<string>", run.__name__, _future_flags(caller))
        if isinstance(globals, dict) and isinstance(source, CodeType):
            given = globals.setdefault("__builtins__", snippet_builtins)
            if given is not snippet_builtins and _needs_inserted_names(source):
                names = vars(given) if isinstance(given, ModuleType) else given or {}
                globals["__builtins__"] = names | {n: snippet_builtins[n] for n in INSERTED_NAMES}
        return run(source, globals, locals, **options)

    return checked


def _future_flags(frame: FrameType) -> int:
    flags: int = frame.f_code.co_flags & FUTURE_FLAGS
    return flags


def _needs_inserted_names(code: CodeType) -> bool:
    return any(INSERTED_NAMES.intersection(each.co_names) for each in (code, *code_inside(code)))
