"""The entries of the setting `native_tools`, which are tools that a model's provider runs."""

import sys
from dataclasses import replace
from typing import Any

from orchestrator._spec.declarations.marks import ToolOptions, options_in
from sandbox.embedding import marks_of, without_marks

TOOLS_NOT_STORED = "(tools that were not stored)"
"""What a store keeps in place of `native_tools`, which can hold credentials."""
_RUN_BY_THE_CLIENT = ("memory", "computer")


def is_native_tool(entry: object) -> bool:
    """Say whether it is a provider's tool, or the class of one."""
    # A program that has one of these has imported pydantic-ai, and no other should have to.
    module = sys.modules.get("pydantic_ai.native_tools")
    kind = entry if isinstance(entry, type) else type(entry)
    return module is not None and issubclass(kind, module.AbstractNativeTool)


def checked_native_tools(entries: object) -> tuple[Any, ...]:
    """Return the entries with their marks, or raise `ValueError`."""
    if entries == TOOLS_NOT_STORED:
        raise ValueError(
            "this conversation was started with native_tools, which a store cannot keep. Pass "
            "them to resume again, or pass [] to continue without them"
        )
    if not isinstance(entries, list | tuple):
        raise ValueError("give a list, such as [WebSearchTool()]")
    seen = set()
    for entry in entries:
        tool = without_marks(entry)
        if not is_native_tool(tool):
            raise ValueError(
                "give tools from pydantic_ai.native_tools, such as WebSearchTool(). Your own "
                "functions belong in the agent's `tools`"
            )
        if isinstance(tool, type):
            raise ValueError(f"{tool.__name__} is a class: list {tool.__name__}() instead")
        _check_tool(tool, entry)
        if tool.unique_id in seen:
            raise ValueError(f"{tool.unique_id} is listed twice")
        seen.add(tool.unique_id)
    return tuple(entries)


def _check_tool(tool: Any, entry: object) -> None:
    name, marks = type(tool).__name__, marks_of(entry)
    if tool.kind in _RUN_BY_THE_CLIENT:
        raise ValueError(f"a provider does not run {name}: put your own functions in `tools`")
    if marks.keys() - {"options"} or replace(options_in(marks), untrusted=None) != ToolOptions():
        raise ValueError(
            f"the provider runs {name} without asking, so the only mark that can hold is "
            "tool(..., untrusted=)"
        )
