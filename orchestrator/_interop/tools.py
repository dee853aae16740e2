"""Presents pydantic-ai's tools and toolsets as functions that snippets can call."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any

import anyio
from pydantic import ValidationError
from pydantic_ai import Agent, ApprovalRequired, CallDeferred, RunContext, RunUsage, ToolReturn
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool

from orchestrator._model.pydantic_ai_internals import (
    abandon_threads_on_cancel,
    function_schema_of,
    source_of,
)
from orchestrator._records.errors import ConfigError
from orchestrator._records.text import as_text
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.marks import ALWAYS, options_in
from orchestrator._spec.declarations.tools import NEEDS_APPROVAL, Tool, ValueWithNote
from orchestrator._spec.reading.names import usable_names
from orchestrator._spec.validation.checked_arguments import CheckedArguments, Values
from orchestrator._spec.validation.inputs import with_defaults
from orchestrator._spec.validation.tool_arguments import DEFAULT_MAX_SIZE, ToolArguments
from sandbox.embedding import (
    CallFailed,
    ToolThreads,
    call_function,
    cut,
    in_slices,
    marks_of,
    one_at_a_time,
    pause,
    split_images,
    to_plain,
)

_PROBLEMS_SHOWN = 5
_PROBLEM_LENGTH = 300


def open_toolsets(
    entries: Sequence[Tool], model: Any, context: Mapping[str, Any], conversation: str
) -> "list[OpenToolset]":
    """Prepare these entries of `tools` for one conversation. None is entered yet."""
    run = RunContext(
        deps=_deps(Context(context)),
        model=model if isinstance(model, Model) else _ModelOnDemand(model),
        usage=RunUsage(),
        run_id=conversation,
        conversation_id=conversation,
    )
    barrier = _Barrier()
    return [OpenToolset(entry, run, barrier) for entry in entries]


def _deps(context: Context) -> Any:
    return context.get("deps", context)


class OpenToolset:
    """One entry of `tools` during one conversation."""

    def __init__(self, entry: Tool, run: RunContext[Any], barrier: "_Barrier") -> None:
        self.run = run
        self.barrier = barrier
        self.tools: dict[str, ToolsetTool[Any]] = {}
        """The tools of the latest step, by their names in pydantic-ai."""
        self._entry = entry
        self._is_single = not isinstance(entry.toolset, AbstractToolset)
        self.toolset: AbstractToolset[Any] = (
            FunctionToolset([entry.toolset]) if self._is_single else entry.toolset
        )
        self._definitions: list[Any] | None = None
        self._functions: list[_Function] = []

    async def enter(self, entered: AsyncExitStack) -> None:
        self.toolset = await self.toolset.for_run(self.run)
        await entered.enter_async_context(self.toolset)

    async def next_step(self) -> Tool:
        """Return the entry with the functions that it offers now."""
        self.run = replace(self.run, run_step=self.run.run_step + 1)
        self.toolset = await self.toolset.for_run_step(self.run)
        self.tools = await self.toolset.get_tools(self.run)
        definitions = [(name, t.tool_def, _function_behind(t)) for name, t in self.tools.items()]
        if definitions != self._definitions:
            self._functions, self._definitions = await in_slices(self._read), definitions
        entry = self._entry
        written = "" if self._is_single else entry.description
        return replace(
            entry,
            name=entry.name if entry.is_namespace else "",
            functions=self._functions,
            description=written or _text_of(await self.toolset.get_instructions(self.run)),
        )

    def _read(self) -> "list[_Function]":
        entry, functions = self._entry, []
        options = options_in(entry.marks if self._is_single else {})
        # A name that needs no change comes first, so that it keeps its spelling.
        names = sorted(self.tools, key=lambda name: not name.isidentifier())
        for own_name, usable in zip(names, usable_names(names), strict=True):
            pause()
            name = f"{entry.name}.{usable}" if entry.is_namespace else options.name or usable
            functions.append(_Function(name, own_name, options.description, self))
        return functions


def _text_of(instructions: Any) -> str:
    parts = instructions if isinstance(instructions, list | tuple) else [instructions]
    return "\n\n".join(str(getattr(part, "content", part)) for part in parts if part).strip()


def _function_behind(tool: Any) -> object:
    """Find the user's function, which may have a mark of ours, as in `Tool(needs_approval(f))`."""
    schema = function_schema_of(tool)
    return schema.function if schema else None


def marks_on(tool: ToolsetTool[Any]) -> dict[str, Any]:
    """Return the marks on a tool's function, or the one that says that it is an MCP server's."""
    marks, leaves = dict(marks_of(_function_behind(tool))), list[object]()
    if mcp := sys.modules.get("pydantic_ai.mcp"):
        source_of(tool).toolset.apply(leaves.append)
        if any(isinstance(leaf, mcp.MCPToolset) for leaf in leaves):
            marks["from_mcp"] = True
    return marks


@asynccontextmanager
async def when_free(tool: ToolsetTool[Any]) -> AsyncIterator[None]:
    """If a tool's function is marked `sequential`, keep this process's other calls to it apart."""
    if "sequential" not in marks_of(function := _function_behind(tool)):
        yield
        return
    takes_executor = anyio.get_cancelled_exc_class() is asyncio.CancelledError
    async with one_at_a_time(function):
        with Agent.using_thread_executor(ToolThreads()) if takes_executor else nullcontext():
            yield


class _Function:
    def __init__(
        self, name: str, own_name: str, description: str | None, source: OpenToolset
    ) -> None:
        definition = source.tools[own_name].tool_def
        if definition.kind == "external":
            raise ConfigError(
                f"the pydantic-ai tool {own_name} is external, so there is no function for a "
                "snippet to call: filter it out, or list a function that does its work"
            )
        self.name = name
        self.description = description or definition.description or ""
        self.inputs = definition.parameters_json_schema
        self.returns = definition.return_schema or None
        hints = definition.annotations
        marks = marks_on(source.tools[own_name])
        if definition.kind == "unapproved":
            marks["approval"] = ALWAYS
        if hints and (hints.idempotent or hints.read_only):
            marks["idempotent"] = True
        self.marks: Mapping[str, Any] = marks
        self._own_name = own_name
        self._source = source
        self.arguments = ToolArguments(name, self.inputs, DEFAULT_MAX_SIZE)

    def bind(self, args: list[Any], kwargs: dict[str, Any]) -> CheckedArguments:
        tool, sent = self._source.tools[self._own_name], self.arguments.bind(args, kwargs)
        try:
            return checked_arguments(tool, sent, _validated(tool, sent))
        except ValidationError as error:
            problems = "; ".join(
                cut(f"{'.'.join(map(str, each['loc']))}: {each['msg']}", _PROBLEM_LENGTH)
                for each in error.errors()[:_PROBLEMS_SHOWN]
            )
            raise TypeError(f"bad call to {self.name}: {problems}") from None

    async def call(
        self, arguments: dict[str, Any], context: Context, approved: bool = False
    ) -> object:
        try:
            result = await call_function(self._run, [arguments, context, approved], {})
            if isinstance(result, ToolReturn):
                return await in_slices(_unwrapped, result)
            return result
        except ApprovalRequired:
            return NEEDS_APPROVAL
        except CallDeferred:
            problem = f"{self.name} deferred its result, and a snippet cannot be given one later"
            raise CallFailed(NotImplementedError(problem)) from None
        except (Exception, SystemExit) as error:
            raise CallFailed(error) from error

    async def _run(self, arguments: dict[str, Any], context: Context, approved: bool) -> object:
        source = self._source
        tool = source.tools[self._own_name]
        left = None if context.deadline is None else context.deadline - time.monotonic()
        run = replace(
            source.run,
            deps=_deps(context),
            usage=RunUsage(),
            deadline=None if left is None else datetime.now(UTC) + timedelta(seconds=left),
            tool_name=self._own_name,
            tool_call_id=context.call_id,
            tool_call_approved=approved,
            max_retries=tool.max_retries,
        )
        runs_alone = tool.tool_def.sequential or "sequential" in self.marks
        try:
            async with source.barrier.enter(alone=runs_alone), when_free(tool):
                # Otherwise pydantic-ai waits for a sync tool's thread, past any deadline.
                with abandon_threads_on_cancel():
                    if check := tool.args_validator_func:
                        await call_function(partial(check, run), [], arguments)
                    return await source.toolset.call_tool(self._own_name, arguments, run, tool)
        finally:
            charge(run.usage, context)


def charge(usage: RunUsage, context: Context) -> None:
    """Count the requests of an agent that the tool ran with `usage=ctx.usage`."""
    if usage.requests or usage.total_tokens:
        context.add_usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cost=None if usage.cost is None else float(usage.cost),
            requests=usage.requests,
        )


def _unwrapped(result: ToolReturn[Any]) -> object:
    """Keep the value for the snippet, and the content for the model. Metadata is for neither."""
    if not result.content:
        return result.return_value
    parts = [result.content] if isinstance(result.content, str) else list(result.content)
    said, media = split_images(to_plain(parts))
    return ValueWithNote(result.return_value, " ".join(map(as_text, said)), media)


class _Barrier:
    """Lets calls overlap, except that a `sequential` tool runs alone. Calls begin in order."""

    def __init__(self) -> None:
        self._entrance = anyio.Lock(fast_acquire=True)
        self._running = 0
        self._all_ended = anyio.Event()

    @asynccontextmanager
    async def enter(self, alone: bool) -> AsyncIterator[None]:
        async with self._entrance:
            if alone:
                while self._running:
                    await self._all_ended.wait()
                yield
                return
            self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._all_ended.set()
                self._all_ended = anyio.Event()


class _ModelOnDemand(WrapperModel):
    """Stands for a model that was given by name. Few tools use it, so it is loaded only then."""

    def __init__(self, name: str | None) -> None:
        Model.__init__(self)
        self._name = name

    @cached_property
    def wrapped(self) -> Model:  # type: ignore[override]
        if self._name is None:
            raise ConfigError("a tool used ctx.model, and its agent has no model")
        return infer_model(self._name)


def _validated(tool: ToolsetTool[Any], sent: Values, context: Any = None) -> Values:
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
        lambda _, changes: _validated(tool, sent | changes, context),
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
