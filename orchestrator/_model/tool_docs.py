"""What a model can read about its tools: in the prompt, or from `help(name)`."""

import functools
import inspect
import textwrap
from typing import Any

from orchestrator._model.notation import Notation
from orchestrator._spec.agent_spec import AgentSpec
from orchestrator._spec.settings import did_you_mean
from orchestrator._spec.tools import Function, original
from sandbox.embedding import HostFunction, pause

_SUMMARY_LENGTH = 100
_MAX_LENGTH = 4_000_000
"""More than any model can read. Past it, a function is only named."""


def in_full(spec: AgentSpec, language: str, name: str | None = None) -> list[str]:
    """Document every function in full, or only the tool, namespace or function of that name."""
    entries, room, dataframes = [], _MAX_LENGTH, spec.config.dataframes
    for tool in spec.tools:
        if tool.description and name in (None, tool.name):
            entries.append(entry(tool.name, tool.description))
        for function in tool.functions:
            pause()
            if name in (None, tool.name, function.name):
                entries.append(
                    _in_full(function, language, dataframes) if room > 0 else function.name
                )
                room -= len(entries[-1])
    return entries


def in_brief(spec: AgentSpec) -> list[str]:
    """Give each function one line. A server's instructions apply to every call, so stay whole."""
    entries = []
    for tool in spec.tools:
        if tool.server and tool.description:
            entries.append(entry(tool.name, tool.description))
        entries += [
            f"{function.name}: {_summary(_description(function))}".removesuffix(": ")
            for function in tool.functions
        ]
    return entries


def look_up(spec: AgentSpec, language: str, name: str | None) -> str:
    """Answer `help(name)`, or raise `LookupError`."""
    if not name:
        return "\n".join(in_brief(spec)) or "There are no functions."
    if entries := in_full(spec, language, name):
        return "\n".join(entries)
    known = [function.name for tool in spec.tools for function in tool.functions]
    raise LookupError(f"there is no function '{name[:100]}'.{did_you_mean(name, known)}")


def entry(heading: str, description: str | None) -> str:
    return f"{heading}\n{textwrap.indent(description, '    ')}" if description else heading


def _in_full(function: Function, language: str, dataframes: bool) -> str:
    return entry(_heading(function, language, dataframes), _description(function))


def _summary(description: str) -> str:
    pause()
    start = " ".join(description.partition("\n\n")[0].split())[: 2 * _SUMMARY_LENGTH]
    return textwrap.shorten(start, _SUMMARY_LENGTH, placeholder="...")


def _description(function: Function) -> str:
    if isinstance(function, HostFunction):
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
