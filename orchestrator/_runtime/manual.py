"""What a model can read about its tools: in the prompt, or from `help(name)`."""

import functools
import inspect
import textwrap

from orchestrator._definitions.plan import Plan
from orchestrator._definitions.settings import did_you_mean
from orchestrator._definitions.tools import Function, original
from orchestrator._runtime.notation import Notation
from sandbox._host.functions import HostFunction
from sandbox._host.signature import Signature

_SUMMARY_LENGTH = 100


def in_full(plan: Plan, language: str, name: str | None = None) -> list[str]:
    """Every entry, or those of one tool, namespace or function."""
    entries = []
    for tool in plan.tools:
        if tool.description and name in (None, tool.name):
            entries.append(entry(tool.name, tool.description))
        entries += [
            entry(_heading(function, language), _description(function))
            for function in tool.functions
            if name in (None, tool.name, function.name)
        ]
    return entries


def in_brief(plan: Plan) -> list[str]:
    return [
        f"{function.name}: {_summary(_description(function))}".removesuffix(": ")
        for tool in plan.tools
        for function in tool.functions
    ]


def look_up(plan: Plan, language: str, name: str | None) -> str:
    if not name:
        return "\n".join(in_brief(plan)) or "There are no functions."
    if entries := in_full(plan, language, name):
        return "\n".join(entries)
    known = [function.name for tool in plan.tools for function in tool.functions]
    raise LookupError(f"there is no function '{name[:100]}'.{did_you_mean(name, known)}")


def entry(heading: str, description: str | None) -> str:
    return f"{heading}\n{textwrap.indent(description, '    ')}" if description else heading


def _summary(description: str) -> str:
    return textwrap.shorten(description.partition("\n\n")[0], _SUMMARY_LENGTH, placeholder="...")


def _description(function: Function) -> str:
    if isinstance(function, HostFunction):
        return inspect.getdoc(original(function.function)) or ""
    return function.description


def _heading(function: Function, language: str) -> str:
    if isinstance(function, HostFunction):
        return _signature(function.name, function.signature, language)
    notation = Notation(language)
    call = notation.call(function.name, function.inputs)
    return f"{call} -> {notation.shape(function.returns)}" if function.returns else call


@functools.lru_cache(maxsize=1024)
def _signature(name: str, signature: Signature, language: str) -> str:
    return Notation(language).function(name, signature)
