"""An agent's sandbox as a pydantic-ai toolset. The model of a pydantic-ai agent writes the code."""

import mimetypes
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any, Self

import anyio
from pydantic_ai import DeferredToolRequests, RunContext, ToolApproved, ToolDenied
from pydantic_ai.exceptions import ToolFailed, UserError
from pydantic_ai.messages import BinaryContent, ToolCallPart, ToolReturn
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_ai.usage import RunUsage
from pydantic_core import SchemaValidator, core_schema

from orchestrator._api import chat_access
from orchestrator._api.chat import Chat
from orchestrator._core.tree.cancellation import shielded
from orchestrator._model.history import attachments
from orchestrator._model.prompts.instructions import instructions
from orchestrator._model.prompts.prompt import RUN_CODE
from orchestrator._records.errors import ConfigError
from orchestrator._records.outcome import Cancel, Ok, media_for_a_model
from orchestrator._records.trace import NO_USAGE
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.reading.pydantic_ai_agents import DEPS
from sandbox.embedding import in_slices

_VALIDATOR = SchemaValidator(
    core_schema.typed_dict_schema({"code": core_schema.typed_dict_field(core_schema.str_schema())})
)
_SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string"}},
    "required": ["code"],
    "additionalProperties": False,
}
_CHANGED = "It was approved only with other arguments, and a snippet's call cannot be changed."


class SandboxToolset(AbstractToolset[Any]):
    """What `Orchestrator.as_toolset` returns. It makes another toolset for each run."""

    def __init__(
        self,
        spec: AgentSpec,
        options: Mapping[str, Any],
        start: Callable[[Mapping[str, Any]], Awaitable[Chat]],
    ) -> None:
        if not spec.config.language:
            raise ConfigError(f'{spec.name} runs no code: give it language="lua" or "python"')
        # Each snippet is a turn of a chat, and that chat lasts as long as the pydantic-ai run.
        lifetime = "iteration" if spec.config.binding_scope == "iteration" else "conversation"
        self.options: dict[str, Any] = {**options, "binding_scope": lifetime, "idle_timeout": None}
        self.start = start
        self._name = spec.name

    @property
    def id(self) -> None:
        return None

    @property
    def label(self) -> str:
        return f"as_toolset({self._name})"

    async def for_run(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        return _RunToolset(self, ctx)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        raise self._outside_a_run()

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        raise self._outside_a_run()

    def _outside_a_run(self) -> UserError:
        return UserError(f"{self.label} works only in a run of an agent, which calls its for_run()")


class _RunToolset(AbstractToolset[Any]):
    """The sandbox of one run. pydantic-ai enters it as the run begins, and exits it at the end."""

    _chat: Chat
    _definition: ToolDefinition

    def __init__(self, source: SandboxToolset, run: RunContext[Any]) -> None:
        self._source = source
        self._deps = run.deps
        self._usage = run.usage
        self._usage_added = NO_USAGE
        self._one_snippet_at_a_time = anyio.Lock()
        """Keeps a second call from ending a snippet that waits for approval."""

    @property
    def id(self) -> None:
        return None

    @property
    def label(self) -> str:
        return self._source.label

    async def __aenter__(self) -> Self:
        options = self._source.options
        context = {} if self._deps is None else {DEPS: self._deps}
        context |= options.get("context") or {}
        self._chat = await self._source.start(options | {"context": context})
        try:
            description = await chat_access.on_its_loop(self._chat, self._describe)
        except BaseException:
            await shielded(self._chat.stop)
            raise
        self._definition = ToolDefinition(
            name=RUN_CODE, description=description, parameters_json_schema=_SCHEMA
        )
        return self

    async def __aexit__(self, *exception: Any) -> None:
        try:
            await shielded(self._chat.stop)
        finally:
            self._add_usage()  # a cast may have run on after its snippet

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tool = ToolsetTool(
            toolset=self,
            tool_def=self._definition,
            max_retries=ctx.max_retries,
            args_validator=_VALIDATOR,
        )
        return {RUN_CODE: tool}

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        self._usage = ctx.usage
        async with self._one_snippet_at_a_time:
            try:
                outcomes = [await chat_access.run_models_code(self._chat, tool_args["code"])]
                while (following := await self._after_decision(outcomes[-1], ctx)) is not None:
                    outcomes.append(following)
            finally:
                self._add_usage()
        return await self._result_of(outcomes)

    async def _describe(self) -> str:
        conversation = chat_access.conversation_of(self._chat)
        text = await in_slices(_documentation, await conversation.connected_spec())
        return "\n\n".join(filter(None, [text, conversation.checkpoint().description]))

    async def _after_decision(
        self, outcome: Ok | Cancel, run: RunContext[Any]
    ) -> Ok | Cancel | None:
        """Put a pending call to the run's handlers of deferred calls, and resume the snippet.

        It returns `None` if nothing is pending, or if no handler decides.
        """
        request = next((each for each in outcome.pending if each.kind == "approval"), None)
        if not (request and run.tool_manager):
            return None
        call = ToolCallPart(request.tool, request.arguments, request.id)
        results = await run.tool_manager.resolve_deferred_tool_calls(
            DeferredToolRequests(approvals=[call])
        )
        decision = results.to_tool_call_results().get(request.id) if results else None
        if isinstance(decision, ToolDenied):
            return await self._chat.deny(request.id, decision.message)
        if not isinstance(decision, ToolApproved):
            return None
        if decision.override_args is not None:
            return await self._chat.deny(request.id, _CHANGED)
        return await self._chat.approve(request.id)

    async def _result_of(self, outcomes: list[Ok | Cancel]) -> Any:
        config, last = chat_access.conversation_of(self._chat).spec.config, outcomes[-1]
        report = await chat_access.describe_script(outcomes, config, asker="this program")
        shown = media_for_a_model(outcomes) if config.vision else []
        sent = attachments.LIMITS.select(shown)
        media = attachments.content(sent, shown)
        if not (last.ok or media or last.files):  # a `ToolFailed` can carry only text
            raise ToolFailed(report)
        files = {name: _file(name, data) for name, data in last.files.items()}
        metadata = {"files": files} if files else None
        return ToolReturn([report, *media] if media else report, metadata=metadata)

    def _add_usage(self) -> None:
        """Add what the sub-agents have spent since the last time to the run's own usage."""
        earlier, now = self._usage_added, self._chat.usage
        self._usage_added = now
        cost = (now.cost or 0) - (earlier.cost or 0)
        spent = RunUsage(
            requests=now.requests - earlier.requests,
            input_tokens=now.input_tokens - earlier.input_tokens,
            output_tokens=now.output_tokens - earlier.output_tokens,
            cost=Decimal(f"{cost:.12g}") if cost > 0 else None,
        )
        self._usage.incr(spent)


def _documentation(spec: AgentSpec) -> str:
    """Give an agent's prompt without its role and its way of answering. The run has its own."""
    lifetime = "iteration" if spec.config.binding_scope == "iteration" else "turn"
    config = spec.config.model_copy(update={"protocol": "tools", "binding_scope": lifetime})
    prompt = instructions(
        replace(spec, instruction="", config=config), None, config.max_tree_agents
    )
    return prompt.rpartition("# Answering")[0].strip()


def _file(name: str, data: bytes) -> BinaryContent:
    """Wrap a file's bytes, so that the run's messages can still be written as JSON."""
    media_type = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return BinaryContent(data, media_type=media_type)
