"""The arguments of a pydantic-ai tool, whether a snippet calls it or a pydantic-ai agent does."""

import json
from functools import partial
from typing import Any

from pydantic_ai.toolsets import ToolsetTool

from orchestrator._model.pydantic_ai_internals import function_schema_of
from orchestrator._spec.schemas.checked_arguments import CheckedArguments, Values
from orchestrator._spec.schemas.inputs import with_defaults
from sandbox.embedding import to_plain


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
    if schema is None:  # a server or the like will fill in its defaults
        return with_defaults(tool.tool_def.parameters_json_schema, values)
    # A model is told of a single argument's fields, and not of the argument.
    if schema.single_arg_name and schema.single_arg_name in values:
        fields = to_plain(values[schema.single_arg_name], or_repr=True)
        return fields if isinstance(fields, dict) else values
    aliases = {name: alias for alias, name in schema.parameter_names.items()}
    return {aliases.get(name, name): value for name, value in values.items()}
