"""The arguments of a pydantic-ai tool, whether a snippet calls it or a pydantic-ai agent does."""

import json
from functools import partial
from typing import Any

from pydantic_ai.toolsets import ToolsetTool

from orchestrator._spec.schemas.checked_arguments import CheckedArguments, Values
from orchestrator._spec.schemas.tool_arguments import with_defaults
from sandbox.embedding import to_plain


def function_schema_of(tool: Any) -> Any:
    """Find what pydantic-ai knows about the user's function. Not every tool has one."""
    while hasattr(tool, "source_tool"):  # a combined toolset wraps the tools of its parts
        tool = tool.source_tool
    return getattr(getattr(tool, "call_func", None), "__self__", None)


def validated(tool: ToolsetTool[Any], sent: Values, context: Any = None) -> Values:
    # A model's arguments come as JSON, in which even a strict type may be written as text.
    values: Values = tool.args_validator.validate_json(json.dumps(sent), context=context)
    return values


def checked_arguments(
    tool: ToolsetTool[Any], sent: Values, values: Values, context: Any = None
) -> CheckedArguments:
    """`values` is what the tool's validator made of `sent`, under the validation `context`."""
    return CheckedArguments(
        values,
        partial(_described, tool),
        lambda _, changes: validated(tool, sent | changes, context),
    )


def _described(tool: ToolsetTool[Any], values: Values) -> Values:
    schema = function_schema_of(tool)
    if not hasattr(schema, "single_arg_name"):  # a server or the like will fill in its defaults
        return with_defaults(tool.tool_def.parameters_json_schema, values)
    if schema.single_arg_name in values:  # a model is told of that argument's fields, and not of it
        fields = to_plain(values[schema.single_arg_name], or_repr=True)
        return fields if isinstance(fields, dict) else values
    aliases = {name: alias for alias, name in getattr(schema, "parameter_names", {}).items()}
    return {aliases.get(name, name): value for name, value in values.items()}
