"""All that a model is given besides the conversation: its instructions and its native tools."""

from dataclasses import replace
from typing import Any

from pydantic_ai.messages import InstructionPart
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.tools import ToolDefinition

from orchestrator._model.prompts.instructions import instructions
from orchestrator._spec.declarations.contracts import Contract
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.validation.json_schemas import flatten, parts_of, with_definitions_apart
from orchestrator._spec.validation.schema import JsonSchema, Schema
from sandbox.embedding import in_slices

RUN_CODE = "run_code"
FINAL_RESULT = "final_result"
_WRAPPER = "value"


class Prompt:
    def __init__(self, spec: AgentSpec, returns: Schema | None, most_agents: int | None) -> None:
        self.returns = returns
        self.instructions = instructions(spec, returns, most_agents)
        self.contracts = spec.contract_targets()
        self._without_additions: dict[bool, ModelRequestParameters] = {}
        self.parameters = ModelRequestParameters()
        if spec.config.protocol == "tools":
            self.parameters = ModelRequestParameters(
                function_tools=[*_run_code(spec), *self._native_contracts()],
                output_tools=[_final_result(returns)] if returns else [],
                output_mode="tool" if returns else "text",
            )

    def parameters_for(self, added_instructions: str, *, cache: bool) -> ModelRequestParameters:
        """Return the parameters of one turn's requests, which ask the provider to cache them.

        `cache` is set here and not among the settings, because every setting then overrides it,
        including those of the `Model` object.
        """
        if cache not in self._without_additions:
            parts = [InstructionPart(self.instructions)] if self.instructions else []
            parameters = replace(self.parameters, instruction_parts=parts, cache=cache or None)
            self._without_additions[cache] = parameters
        parameters = self._without_additions[cache]
        if not added_instructions:
            return parameters
        added = InstructionPart(added_instructions, dynamic=True)  # the cached beginning ends here
        return replace(parameters, instruction_parts=[*(parameters.instruction_parts or ()), added])

    def result_in(self, arguments: dict[str, Any]) -> Any:
        """Take the answer out of the arguments of `final_result`."""
        assert self.returns
        if _is_object(self.returns.json) or len(arguments) != 1:
            return arguments
        return next(iter(arguments.values()))

    def _native_contracts(self) -> list[ToolDefinition]:
        targets = self.contracts.items()
        return [_contract_tool(name, each.contract) for name, each in targets if each.contract]


async def prompt_for(spec: AgentSpec, returns: Schema | None, most_agents: int | None) -> Prompt:
    """Return an agent's prompt. It is made once, and all the agent's conversations share it."""
    key = (Prompt, returns, most_agents)
    if key not in spec.cache:
        spec.cache[key] = await in_slices(Prompt, spec, returns, most_agents)
    prompt: Prompt = spec.cache[key]
    return prompt


def _run_code(spec: AgentSpec) -> list[ToolDefinition]:
    if not (language := spec.config.language):
        return []
    description = f"Run {language.title()} in the sandbox, and see its value and what it printed."
    schema = _object_with("code", {"type": "string"})
    return [ToolDefinition(name=RUN_CODE, description=description, parameters_json_schema=schema)]


def _final_result(returns: Schema) -> ToolDefinition:
    schema, definitions = with_definitions_apart(returns.json)
    if not _is_object(schema):  # a tool's arguments must be an object, so any other is wrapped
        schema = _object_with(_WRAPPER, schema)
    return ToolDefinition(
        name=FINAL_RESULT,
        description="Give your answer. This ends your turn.",
        parameters_json_schema=schema | ({"$defs": definitions} if definitions else {}),
        strict=_strictness(returns),
        kind="output",
    )


def _contract_tool(name: str, contract: Contract) -> ToolDefinition:
    schema, definitions = with_definitions_apart(contract.inputs.json)
    if "type" not in schema:  # the root of a recursive model is only a reference
        schema = flatten(schema, {"$defs": definitions}) | {"type": "object"}
    return ToolDefinition(
        name=name,
        description=contract.description,
        parameters_json_schema=schema | ({"$defs": definitions} if definitions else {}),
        strict=_strictness(contract.inputs.schema),
    )


def _strictness(schema: Schema | None) -> bool | None:
    """Turn a provider's strict mode off for a JSON Schema that leaves an object open.

    Left to choose, pydantic-ai closes every object, and a free-form one then takes only `{}`.
    """
    parts = parts_of(schema.json) if isinstance(schema, JsonSchema) else []
    is_open = any(_is_object(p) and p.get("additionalProperties") is not False for p in parts)
    return False if is_open else None


def _is_object(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "object"


def _object_with(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {name: schema},
        "required": [name],
        "additionalProperties": False,
    }
