"""Finds the errors in a Python snippet, without running it."""

import ast
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator

from sandbox._guest import hints
from sandbox._guest.mistakes import Comparison, Names, Reading
from sandbox._guest.python.language import standard_modules
from sandbox._guest.python.language.imports import Importer
from sandbox._guest.python.language.policy import Policy, Refusal, compile_snippet
from sandbox._guest.python.language.reading import Reader
from sandbox._wire.messages import CheckCode, CodeChecked, Failure

COMPILE_ERRORS = (Refusal, SyntaxError, ValueError, RecursionError, MemoryError)
_CATCH_A_REFUSED_IMPORT = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_MAY_ADD_MODULES = re.compile(r"sys\.path|chdir|\.py\b")


def check(
    request: CheckCode,
    importer: Importer,
    names: Names,
    undefined: Callable[[str], str],
    earlier_effects: Callable[[], Reading],
) -> CodeChecked:
    code, is_quick = request.code.decode(), request.is_quick
    with warnings.catch_warnings(action="ignore"):
        try:
            refused = [] if is_quick else _refused_by_policy(code)
            tree = ast.parse(code)
        except COMPILE_ERRORS as error:
            return CodeChecked([] if is_quick else [compile_failure(error)])
    reader = Reader(names)
    try:
        reading = reader.read(tree)
    except RecursionError:
        reading = reader.reading
        reading.is_dynamic = True
    if not is_quick:
        reading.add_effects_of(earlier_effects())
        imports = _imports_without_fallback(tree)
    elif names.may_call_the_host(reading):
        sure = reading.sure_owners()
        imports = (node for node, owner in reader.imports if owner in sure)
    else:
        return CodeChecked([])
    reading.may_define_any |= any(_is_users_module(node, importer) for node, _ in reader.imports)
    found = Comparison(reading, names, undefined, has_nil=False).result()
    may_add_modules = bool(importer.folder.finder and _MAY_ADD_MODULES.search(code))
    found.failures += [*refused, *_refused_imports(imports, importer, may_add_modules)]
    return found


def _is_users_module(node: ast.Import | ast.ImportFrom, importer: Importer) -> bool:
    """Such a module's source has not been read, and it may add to the built-ins as it loads."""
    is_from = isinstance(node, ast.ImportFrom)
    modules = [getattr(node, "module", "") or ""] if is_from else [n.name for n in node.names]
    return any(
        name not in sys.modules and (name in importer.host_modules or importer.is_in_folder(name))
        for name in modules
    )


def compile_failure(error: Exception) -> Failure:
    if isinstance(error, Refusal):
        return Failure("refused", str(error), error.line)
    if isinstance(error, RecursionError | MemoryError):
        return Failure("syntax", hints.NESTED_TOO_DEEPLY)
    if not isinstance(error, SyntaxError):
        return Failure("syntax", hints.clipped(str(error)))
    message = f"{type(error).__name__}: {error.msg}"
    if error.msg == "'return' outside function":
        message += ". A snippet's value is its last expression, so leave out `return`."
    elif error.text:
        message += f"\n  {error.text.strip()[:200]}"
    return Failure("syntax", hints.clipped(message), error.lineno)


def _refused_by_policy(code: str) -> list[Failure]:
    try:
        compile_snippet(code, "<snippet>")
    except Refusal as first:
        found = [compile_failure(first)]
    else:
        return []
    # The policy stops at its first refusal, so each statement is given to it separately.
    for statement in ast.parse(code).body:
        try:
            Policy().visit(statement)
        except Refusal as refusal:
            if (failure := compile_failure(refusal)) != found[0]:
                found.append(failure)
    return found


def _refused_imports(
    imports: Iterable[ast.Import | ast.ImportFrom], importer: Importer, may_add_modules: bool
) -> Iterator[Failure]:
    """With `may_add_modules`, the code may write a file or change the path before it imports."""
    for node in imports:
        names = [alias.name for alias in node.names]
        try:
            if isinstance(node, ast.ImportFrom):
                importer.check(node.module or "", names, node.level)
            else:
                for name in names:
                    importer.check(name, ())
        except Refusal as refusal:
            module = getattr(refusal, "name", None)
            if not (may_add_modules and module and not standard_modules.is_standard(module)):
                yield Failure("refused", hints.clipped(str(refusal)), node.lineno)


def _imports_without_fallback(tree: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    nodes = [tree]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node
        elif isinstance(node, ast.Try) and any(map(_catches_a_refused_import, node.handlers)):
            nodes += [*node.handlers, *node.orelse, *node.finalbody]
        else:
            nodes += ast.iter_child_nodes(node)


def _catches_a_refused_import(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or any(
        isinstance(node, ast.Name) and node.id in _CATCH_A_REFUSED_IMPORT
        for node in ast.walk(handler.type)
    )
