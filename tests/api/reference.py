"""Writes docs/reference.md from the public docstrings. `make reference` runs it.

griffe parses the docstrings, and griffe2md renders them. Its own signatures and links name private
modules and type aliases, and depend on whether black is installed. So the page has no type hints,
and takes each default from the imported object.
"""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import griffe
import griffe2md
from jinja2 import ChoiceLoader, DictLoader

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "reference.md"
MODULES = [
    "orchestrator",
    "orchestrator.events",
    "orchestrator.human",
    "orchestrator.mcp",
    "orchestrator.testing",
    "sandbox",
    "sandbox.embedding",
]
INTRODUCTION = """# Reference

Every public name, with its parameters, defaults and errors. `make reference` generates this page
from the docstrings, so change those and not the page.
"""
ITEM = "- **{{ item.name }}**{{ item.value or '' }}: {{ item.description | indent(2) }}"
RAISED = "- `{{ item.annotation }}`: {{ item.description | indent(2) }}"
RETURNED = "{{ item.description }}"
SECTIONS = {
    "parameters": ITEM.replace("{{ item.value or '' }}", ""),
    "attributes": ITEM,
    "raises": RAISED,
    "returns": RETURNED,
    "yields": RETURNED,
}
ABSENT = inspect.Parameter.empty


def render():
    loader = griffe.GriffeLoader(
        search_paths=[ROOT],
        docstring_parser=griffe.Parser.google,
        docstring_options={
            "returns_multiple_items": False,
            "returns_named_value": False,
            "warnings": False,
        },
    )
    loader.load("orchestrator")
    loader.load("sandbox")
    modules = {name: importlib.import_module(name) for name in MODULES}
    public = {
        f"{name}.{member}": (loader.modules_collection[name][member], getattr(module, member))
        for name, module in modules.items()
        for member in sorted(module.__all__)
    }
    writer = Writer({source(found).path for found, _ in public.values()})
    parts = [INTRODUCTION, "\n".join(f"- [`{m}`](#{m.replace('.', '')})" for m in MODULES)]
    for name, module in modules.items():
        parts += [f"## `{name}`", inspect.getdoc(module).split("\n\n")[0]]
        for member in sorted(module.__all__):
            parts += writer.describe(member, *public[f"{name}.{member}"], level=3)
    text = "\n\n".join(parts).strip() + "\n"
    return re.sub(r"\n{3,}", "\n\n", re.sub(r" +\n", "\n", text))


class Writer:
    def __init__(self, public_paths):
        self.public_paths = public_paths
        self.environment = griffe2md.prepare_env()
        templates = {
            f"docstring/{kind}.md.jinja": f"\n\n**{kind.title()}:**\n\n"
            f"{{% for item in section.value %}}{line}\n{{% endfor %}}\n\n"
            for kind, line in SECTIONS.items()
        }
        self.environment.loader = ChoiceLoader([DictLoader(templates), self.environment.loader])

    def describe(self, name, found, value, level):
        """Yield the paragraphs about one name, and then about its members."""
        found = source(found)
        yield f"{'#' * level} `{name}`"
        sections = sections_of(found)
        members = self.members(found) if found.is_class else {}
        if found.is_class:
            bases = [source(base) for base in found.resolved_bases]
            if names := [f"`{base.name}`" for base in bases if base.path in self.public_paths]:
                yield f"A subclass of {' and '.join(names)}."
            if "__init__" in found.members:
                sections += sections_of(found["__init__"])
        takes_arguments = any(s.kind is griffe.DocstringSectionKind.parameters for s in sections)
        if found.is_function or takes_arguments:
            yield f"```\n{signature(name, value)}\n```"
        if attributes := [attribute(m, value) for m in members.values() if m.is_attribute]:
            sections.append(griffe.DocstringSectionAttributes(attributes))
        context = griffe2md.prepare_context(found, {"summary": False})
        template = self.environment.get_template("docstring.md.jinja")
        for section in sections:
            yield template.render(**context, docstring_sections=[section])
        for key, member in members.items():
            if not member.is_attribute:
                yield from self.describe(f"{name}.{key}", member, getattr(value, key), level + 1)

    def members(self, found):
        """The documented members, apart from those that a public base class has described."""
        members = {name: found.all_members[name] for name in sorted(found.all_members)}
        return {
            name: source(member)
            for name, member in members.items()
            if not name.startswith("_")
            and member.docstring
            and not (member.inherited and source(member).parent.path in self.public_paths)
        }


def source(found):
    return found.final_target if found.is_alias else found


def sections_of(found):
    sections = list(found.docstring.parsed) if found.docstring else []
    for section in sections:
        if section.kind is griffe.DocstringSectionKind.text:
            section.value = "\n\n".join(map(indent_if_code, section.value.split("\n\n")))
    return sections


def indent_if_code(paragraph):
    """An example loses its indentation when nothing but the summary stands beside it."""
    try:
        compile(paragraph, "", "exec", ast.PyCF_ONLY_AST)
    except SyntaxError:
        return paragraph
    return textwrap.indent(paragraph, "    ") if "(" in paragraph else paragraph


def attribute(member, owner):
    fields = getattr(owner, "model_fields", {})
    default = fields[member.name].default if member.name in fields else ABSENT
    shown = f" (default `{literal(default)}`)" if literal(default) != "..." else None
    return griffe.DocstringAttribute(member.name, description=member.docstring.value, value=shown)


def literal(value):
    if isinstance(value, int) and value >= 2**20 and value % 2**20 == 0:
        return f"{value // 2**20} * 2**20"
    is_plain = value is None or type(value) in (bool, int, float, str, tuple) or value == {}
    return repr(value) if is_plain else "..."


class Verbatim(str):
    __repr__ = str.__str__


def signature(name, function):
    parameters = [
        parameter.replace(
            annotation=ABSENT,
            default=ABSENT if parameter.default is ABSENT else Verbatim(literal(parameter.default)),
        )
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    prefix = "async " if inspect.iscoroutinefunction(function) else ""
    line = f"{prefix}{name}{inspect.Signature(parameters)}"
    if len(line) <= 96:
        return line
    return re.sub(r", (?!\d)", ",\n    ", line).replace("(", "(\n    ", 1)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
