"""All that a model is given besides the conversation: its instructions and its native tools."""

from typing import Any

from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.tools import ToolDefinition

from orchestrator._model.instructions import instructions
from orchestrator._spec.agent_spec import AgentSpec
from orchestrator._spec.schema import Schema

RUN_CODE = "run_code"
FINAL_RESULT = "final_result"
_WRAPPER = "value"


class Prompt:
    def __init__(self, spec: AgentSpec, returns: Schema | None) -> None:
        self.returns = returns
        self.instructions = instructions(spec, returns)
        self.contracts = spec.contract_targets()
        self.parameters = ModelRequestParameters()
        if spec.config.protocol == "tools":
            self.parameters = ModelRequestParameters(
                function_tools=[*_run_code(spec), *self._native_contracts()],
                output_tools=[_final_result(returns.json)] if returns else [],
                output_mode="tool" if returns else "text",
            )

    def result_in(self, arguments: dict[str, Any]) -> Any:
        """Take the answer out of the arguments of `final_result`."""
        assert self.returns
        if _is_object(self.returns.json) or len(arguments) != 1:
            return arguments
        return next(iter(arguments.values()))

    def _native_contracts(self) -> list[ToolDefinition]:
        return [
            ToolDefinition(
                name=name,
                description=target.contract.description,
                parameters_json_schema=target.contract.inputs.json,
            )
            for name, target in self.contracts.items()
            if target.contract
        ]


def prompt_for(spec: AgentSpec, returns: Schema | None) -> Prompt:
    """Return an agent's prompt. It is made once, and all the agent's conversations share it."""
    key = (Prompt, returns)
    if key not in spec.cache:
        spec.cache[key] = Prompt(spec, returns)
    prompt: Prompt = spec.cache[key]
    return prompt


def _run_code(spec: AgentSpec) -> list[ToolDefinition]:
    if not (language := spec.config.language):
        return []
    description = f"Run {language.title()} in the sandbox, and see its value and what it printed."
    schema = _object_with("code", {"type": "string"})
    return [ToolDefinition(name=RUN_CODE, description=description, parameters_json_schema=schema)]


def _final_result(schema: dict[str, Any]) -> ToolDefinition:
    if not _is_object(schema):  # a tool's arguments must be an object, so any other is wrapped
        inner = dict(schema)
        definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
        schema = _object_with(_WRAPPER, inner) | definitions
    return ToolDefinition(
        name=FINAL_RESULT,
        description="Give your answer. This ends your turn.",
        parameters_json_schema=schema,
        kind="output",
    )


def _is_object(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "object"


def _object_with(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {name: schema},
        "required": [name],
        "additionalProperties": False,
    }
