"""What a model can read about each of its tools."""

import functools
import inspect
import textwrap
from typing import Any

from orchestrator._model.prompts.notation import Notation
from orchestrator._spec.declarations.marks import options_in
from orchestrator._spec.declarations.tools import Function, Tool, original
from orchestrator._spec.reading.agent_spec import AgentSpec
from sandbox.embedding import HostFunction, pause

_SUMMARY_LENGTH = 100
_START_LENGTH = 2000
"""How much of a description is read for its summary."""
_MAX_LENGTH = 4_000_000
"""More than any model can read. Past it, a function is only named."""


def in_full(spec: AgentSpec, language: str) -> list[str]:
    """Document every function in full."""
    entries, room, dataframes = [], _MAX_LENGTH, spec.config.dataframes
    for tool in spec.tools:
        if tool.description:
            entries.append(introduction(tool))
        for function in tool.functions:
            pause()
            entries.append(
                function_in_full(function, language, dataframes) if room > 0 else function.name
            )
            room -= len(entries[-1])
    return entries


def introduction(tool: Tool) -> str:
    return entry(tool.name, tool.description) if tool.name else tool.description


def entry(heading: str, description: str | None) -> str:
    return f"{heading}\n{textwrap.indent(description, '    ')}" if description else heading


def function_in_full(function: Function, language: str, dataframes: bool) -> str:
    return entry(_heading(function, language, dataframes), description_of(function))


def function_in_brief(function: Function) -> str:
    return f"{function.name}: {_summary(description_of(function))}".removesuffix(": ")


def _summary(description: str) -> str:
    start = " ".join(description[:_START_LENGTH].partition("\n\n")[0].split())[
        : 2 * _SUMMARY_LENGTH
    ]
    return textwrap.shorten(start, _SUMMARY_LENGTH, placeholder="...")


def description_of(function: Function) -> str:
    if isinstance(function, HostFunction):
        if (given := options_in(function.marks).description) is not None:
            return inspect.cleandoc(given)
        return inspect.getdoc(original(function.function)) or ""
    return function.description


def _heading(function: Function, language: str, dataframes: bool) -> str:
    if isinstance(function, HostFunction):
        return _signature(function.name, function.signature, language, dataframes)
    notation = Notation(language)
    call = notation.call(function.name, function.inputs)
    return f"{call} -> {notation.shape(function.returns)}" if function.returns else call


@functools.lru_cache(maxsize=1024)
def _signature(name: str, signature: Any, language: str, dataframes: bool) -> str:
    return Notation(language, dataframes).function(name, signature)
