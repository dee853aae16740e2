"""Describes the public API as plain data.

`python -m tests.api.surface > tests/api/released.json` records it, when a release is made.
"""

import dataclasses
import importlib
import inspect
import json

import typer.main
from pydantic import BaseModel

MODULES = [
    *("orchestrator", "orchestrator.events", "orchestrator.human", "orchestrator.mcp"),
    *("orchestrator.testing", "sandbox", "sandbox.embedding"),
]
# Users get these from the library, and never construct them.
NOT_CONSTRUCTED = ("Changes", "Chat", "Submission")


def exports(modules=MODULES):
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def members(kind):
    """Map the public members that our own classes give a class to the class that has each."""
    ours = [
        base
        for base in reversed(kind.__mro__)
        if base.__module__.partition(".")[0] in ("orchestrator", "sandbox")
    ]
    return {
        name: base
        for base in ours
        for name in (*vars(base), *vars(base).get("__annotations__", ()))
        if not name.startswith("_") and name != "model_config"
    }


def parameters(function):
    """List each parameter as `name`, with `*` if it is keyword-only, and `=` if it is optional."""
    marks = {"POSITIONAL_ONLY": "/", "KEYWORD_ONLY": "*"}
    variadic = {"VAR_POSITIONAL": "*...=", "VAR_KEYWORD": "**...="}
    return [
        variadic.get(p.kind.name)
        or f"{marks.get(p.kind.name, '')}{p.name}{'' if p.default is p.empty else '='}"
        for p in inspect.signature(function).parameters.values()
    ]


def commands(command, path):
    flags = [flag for p in command.params for flag in p.opts if flag.startswith("-")]
    yield from ((f"{path} {flag}", None) for flag in flags)
    yield path, [p.name for p in command.params if p.param_type_name == "argument"]
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, f"{path} {name}")


def surface(modules=MODULES):
    """Map each public name to its parameters, or to `None` if it is not called."""
    from orchestrator._cli.main import app

    found = dict(commands(typer.main.get_command(app), "$ orchestrator"))
    for name, value in exports(modules):
        found[name] = parameters(value) if inspect.isfunction(value) else None
        if not inspect.isclass(value):
            continue
        has_constructor = inspect.isfunction(value.__init__) or dataclasses.is_dataclass(value)
        if issubclass(value, BaseModel):
            found[name] = [f"*{field}=" for field in value.model_fields]
        elif has_constructor and value.__name__ not in NOT_CONSTRUCTED:
            found[name] = parameters(value.__init__)[1:]
        for member in members(value):
            method = getattr(value, member, None)
            is_method = inspect.isroutine(method) and callable(method)
            found[f"{name}.{member}"] = parameters(method) if is_method else None
    return found


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
