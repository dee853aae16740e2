"""Lists what an agent's setup and modules define, by reading their source without running it."""

import ast
import re
from collections.abc import Iterator

from orchestrator._model.prompts.tool_docs import entry
from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.config import Config

_LUA_LONG_TEXT = re.compile(r"\[(=*)\[.*?\]\1\]", re.DOTALL)
_LUA_DEFINITION = re.compile(
    r"""
    (?P<comment>(?:^--.*\n)*)
    ^(?: function\s+(?P<function>[\w.:]+)\s*\((?P<parameters>[^)]*)\)
      | (?P<names>[\w.]+(?:[ \t]*,[ \t]*[\w.]+)*)[ \t]*=(?!=)
        (?:\s*function\s*\((?P<assigned_parameters>[^)]*)\))?
    )
    """,
    re.VERBOSE | re.MULTILINE,
)
_LUA_LOCALS = re.compile(r"^local\s+(?:function\s+)?(\w+(?:\s*,\s*\w+)*)", re.MULTILINE)
_LUA_RETURN = re.compile(r"^return\s*(?:(?P<name>\w+)|\{(?P<fields>.*)\})", re.MULTILINE | re.S)
_LUA_FIELD = re.compile(r"(\w+)\s*=(?!=)\s*(?:function\s*\(([^)]*)\)|(\w+))?")
_LUA_NESTED = re.compile(r"\{[^{}]*\}|\"[^\"\n]*\"|'[^'\n]*'|--.*")
_LUA_BLOCK_EDGE = re.compile(r"\b(?:function|if|do|end)\b")


def helpers(config: Config) -> list[str]:
    """Return the lines of the prompt about the setup and the modules."""
    lines = []
    is_lua = config.language == "lua"
    if setup := config.setup:
        defined = _lua_globals(setup) if is_lua else _python(setup, "the setup")
        lines += ["These are already defined:", *defined] if defined else []
    for name, source in sorted(config.modules.items()):
        if is_lua:
            statement = f'{name.rpartition(".")[2]} = require("{name}")'
            defined = _lua_module(source, name.rpartition(".")[2])
        else:
            statement = f"import {name}"
            defined = _python(source, f"the module {name}", f"{name}.")
        lines += [f"After `{statement}`:", *defined] if defined else [f"You can `{statement}`."]
    return lines


def _python(source: str, what: str, prefix: str = "") -> list[str]:
    try:
        tree = ast.parse(source.removeprefix("\ufeff"))
    except (SyntaxError, ValueError) as error:
        line = f"line {error.lineno}: {error.msg}" if isinstance(error, SyntaxError) else error
        raise ConfigError(f"{what} is not valid Python: {line}") from None
    return list(dict.fromkeys(_python_entries(tree.body, prefix)))


def _python_entries(body: list[ast.stmt], prefix: str) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if node.name.startswith("_") and not (node.name == "__init__" and prefix):
                continue
            yield entry(_python_heading(node, prefix), ast.get_docstring(node))
            if isinstance(node, ast.ClassDef):
                yield from _python_entries(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            hint = f": {ast.unparse(node.annotation)}" if isinstance(node, ast.AnnAssign) else ""
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from (f"{prefix}{name}{hint}" for name in _assigned_names(target))
        elif isinstance(node, ast.Import | ast.ImportFrom) and not prefix:
            yield ast.unparse(node)


def _python_heading(
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, prefix: str
) -> str:
    if isinstance(node, ast.ClassDef):
        return f"class {prefix}{node.name}"
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    keyword = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
    return f"{keyword}{prefix}{node.name}({ast.unparse(node.args)}){returns}"


def _assigned_names(target: ast.expr) -> Iterator[str]:
    for node in ast.walk(target):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id[0] != "_":
            yield node.id


def _lua_globals(source: str) -> list[str]:
    source = _lua_outline(source)
    local = {name.strip() for names in _LUA_LOCALS.findall(source) for name in names.split(",")}
    found = _lua_definitions(source)
    return [text for name, text in found.items() if re.split(r"[.:]", name)[0] not in local]


def _lua_module(source: str, name: str) -> list[str]:
    source = _lua_outline(source)
    if not (returned := _LUA_RETURN.search(source)):
        return _lua_globals(source)
    found = _lua_definitions(re.sub(r"(?m)^local\s+", "", source))
    if table := returned["name"]:
        members = (text for key, text in found.items() if re.match(rf"{table}[.:]", key))
        return [name + text.removeprefix(table) for text in members]
    entries = []
    for field in _LUA_FIELD.finditer(_without_bodies(returned["fields"])):
        key, parameters, local = field.groups()
        details = found.get(local, "").removeprefix(local) if local else ""
        entries.append(f"{name}.{key}{details if parameters is None else _in_brackets(parameters)}")
    return entries


def _lua_outline(source: str) -> str:
    """Drop long strings and comments, and the indentation that the whole source has."""
    source = _LUA_LONG_TEXT.sub("", source)
    indent = re.search(r"(?m)^([ \t]*)\S", source)
    return re.sub(rf"(?m)^{indent[1]}", "", source) if indent else source


def _lua_definitions(source: str) -> dict[str, str]:
    """Map each public name that an unindented line defines to its entry in the prompt."""
    found = {}
    for match in _LUA_DEFINITION.finditer(source):
        parameters = match["parameters"] if match["function"] else match["assigned_parameters"]
        comment = "\n".join(line.lstrip("- \t") for line in match["comment"].splitlines()).strip()
        for name in map(str.strip, (match["function"] or match["names"]).split(",")):
            if not re.search(r"(?:^|[.:])_", name):
                heading = name if parameters is None else name + _in_brackets(parameters)
                found[name] = entry(heading, comment)
    return found


def _without_bodies(fields: str) -> str:
    """Keep only the outermost level of a table's fields, with each function's parameters."""
    while (simpler := _LUA_NESTED.sub("", fields)) != fields:
        fields = simpler
    kept, depth, start = [], 0, 0
    for edge in _LUA_BLOCK_EDGE.finditer(fields):
        if depth == 0:
            kept.append(fields[start : fields.find(")", edge.end()) + 1])
        depth += -1 if edge[0] == "end" else 1
        start = edge.end()
    return "".join([*kept, fields[start:]])


def _in_brackets(parameters: str) -> str:
    return f"({' '.join(parameters.split())})"
