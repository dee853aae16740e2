"""The entries of an agent's `tools`, named as snippets call them, and the hook around each call."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, cast

from orchestrator._records.errors import ConfigError
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.human import HumanTool
from orchestrator._spec.declarations.marks import check_only, options_in
from orchestrator._spec.declarations.native_tools import is_native_tool
from orchestrator._spec.validation.checked_arguments import CheckedArguments
from sandbox import Media
from sandbox.embedding import CallFailed, HostFunction, marks_of, without_marks

if TYPE_CHECKING:  # it loads jsonschema, which is slow
    from orchestrator._spec.validation.tool_arguments import ToolArguments

Language: TypeAlias = Literal["lua", "python"]


class SchemaFunction(Protocol):
    """A function of another process or of another library, described by JSON Schemas."""

    name: str
    description: str
    inputs: dict[str, Any]
    returns: dict[str, Any] | None
    marks: Mapping[str, Any]
    arguments: "ToolArguments"
    """The part of `bind` that checks against `inputs`, and runs none of the user's code."""

    def bind(self, args: list[Any], kwargs: dict[str, Any]) -> CheckedArguments:
        """Check a call's arguments, or raise `TypeError`."""

    async def call(
        self, arguments: dict[str, Any], context: Context, approved: bool = False
    ) -> object:
        """Call it with the `values` from `bind`, and return the result or raise `CallFailed`.

        The result may be a `ValueWithNote`. If no person has `approved` the call, it may also be
        `NEEDS_APPROVAL`.
        """


NEEDS_APPROVAL = object()
"""What a function returns if it will do its work only once a person has approved the call."""

Function: TypeAlias = HostFunction | SchemaFunction


@dataclass(frozen=True)
class ValueWithNote:
    """A function's result, with text that has no place in it and goes in the snippet's output."""

    value: object
    note: str
    media: Sequence[Media] = ()
    """The media that came with the note. They are shown as the snippet's own."""


class SessionExpired(CallFailed):
    """The server turned a call away without running it, so a new connection may send it again."""


class ServerFunctions(list[SchemaFunction]):
    """A server's functions, and its instructions on how to use them."""

    def __init__(
        self, functions: Iterable[SchemaFunction] = (), instructions: str = "", mistake: str = ""
    ) -> None:
        super().__init__(functions)
        self.instructions = instructions
        self.mistake = mistake
        """Says so if the user named a tool that the server does not have."""
        self.is_outdated: Callable[[], bool] = lambda: False
        self.list_again: Callable[[], Awaitable[ServerFunctions]] | None = None
        """Asks the same connection for the functions that the server has now."""


class ToolServer(ABC):
    """A namespace whose functions are known only once it is connected to."""

    name: str
    """The name of the namespace in the sandbox."""
    connect_timeout: float | None
    """The seconds in which the server must connect, or list its tools again."""

    @abstractmethod
    def connect(self, on_lost: Callable[[], None]) -> AbstractAsyncContextManager[ServerFunctions]:
        """Connect, and give the server's functions. Call `on_lost` if it can take no more calls."""


@dataclass(frozen=True)
class Tool:
    """One entry of `tools`."""

    name: str
    """It is empty for a toolset whose functions are in no namespace."""
    functions: Sequence[Function]
    is_namespace: bool = False
    description: str = ""
    server: ToolServer | None = None
    asks_a_person: bool = False
    holder: object = None
    """For a namespace, the object that has its functions."""
    marks: Mapping[str, Any] = field(default_factory=dict)
    """The marks on a namespace or a toolset as a whole. A function's own are in its `marks`."""
    toolset: Any = None
    """A pydantic-ai toolset or tool. Each conversation asks it for its functions."""

    @property
    def global_names(self) -> list[str]:
        return [self.name] if self.name else [function.name for function in self.functions]


def tool_from(listed: object) -> Tool:
    tool = _tool_from(listed)
    if not tool.server and tool.toolset is None:  # those are checked once they have been listed
        check_marks(tool)
    return tool


def check_marks(tool: Tool) -> None:
    members = (function.name.rpartition(".")[2] for function in tool.functions)
    check_only(tool.name or type(tool.toolset).__name__, tool.marks, members)
    for function in tool.functions:
        check_only(function.name, function.marks, ())


def _tool_from(listed: object) -> Tool:
    entry, marks = without_marks(listed), marks_of(listed)
    options = options_in(marks)
    if is_native_tool(entry):
        kind = getattr(entry, "__name__", type(entry).__name__)
        raise ConfigError(
            f"{kind} is run by the model's provider, so snippets cannot call it. Take it out of "
            f"`tools`, and write config = Config(native_tools=[{kind}(...)])"
        )
    if isinstance(entry, type):
        raise ConfigError(f"the tool {entry.__name__} is a class: list {entry.__name__}() instead")
    if isinstance(entry, ToolServer):
        name, description = options.name or entry.name, options.description or ""
        return Tool(name, [], True, description, server=entry, holder=entry, marks=marks)
    if type(entry).__module__.startswith("mcp."):
        raise ConfigError(
            'an MCP server needs a name for its functions: list MCPTools("Name", server), from '
            "orchestrator.mcp"
        )
    # A program that has one of these has imported pydantic-ai, and no other should have to.
    pydantic_ai: Any = sys.modules.get("pydantic_ai")
    if pydantic_ai and isinstance(entry, pydantic_ai.Tool | pydantic_ai.AbstractToolset):
        is_namespace = bool(options.name) and not isinstance(entry, pydantic_ai.Tool)
        name, description = options.name or "", options.description or ""
        return Tool(name, [], is_namespace, description, holder=entry, marks=marks, toolset=entry)
    if callable(entry):
        name = options.name or getattr(original(entry), "__name__", type(entry).__name__)
        if name == "<lambda>":
            raise ConfigError(
                "a lambda has no name to be called by: define the tool with `def`, or list "
                'tool(lambda ..., name="...")'
            )
        owner = getattr(original(entry), "__self__", None)
        return Tool(
            name,
            [_function(name, cast(Callable[..., Any], listed))],
            asks_a_person=isinstance(owner, HumanTool),
        )
    name = options.name or type(entry).__name__
    if not (methods := _methods_of(entry, name)):
        raise ConfigError(
            f"the tool {entry!r} must be a function, or an object with public methods"
        )
    description = inspect.cleandoc(options.description or type(entry).__doc__ or "")
    return Tool(name, methods, True, description, None, isinstance(entry, HumanTool), entry, marks)


def _methods_of(entry: object, namespace: str) -> list[HostFunction]:
    methods: dict[str, HostFunction] = {}
    for member in dir(entry):
        if _is_own_method(entry, member):
            method = getattr(entry, member)
            name = f"{namespace}.{options_in(marks_of(method)).name or member}"
            if name in methods:
                raise ConfigError(f"two methods of {namespace} are both named {name}")
            methods[name] = _function(name, method)
    return list(methods.values())


def original(function: Callable[..., Any]) -> Callable[..., Any]:
    function = without_marks(function)
    return original(function.func) if isinstance(function, partial) else function


def _is_own_method(entry: object, name: str) -> bool:
    """Say whether it is a public method that does not come from Python or pydantic.

    This looks at the class, so that no property is evaluated.
    """
    if name.startswith("_"):
        return False
    owner = next((base for base in type(entry).__mro__ if name in vars(base)), None)
    if owner is None or owner.__module__.partition(".")[0] in ("builtins", "pydantic"):
        return False
    member = vars(owner)[name]
    return isinstance(member, classmethod) or (callable(member) and not isinstance(member, type))


def _function(name: str, function: Callable[..., Any]) -> HostFunction:
    try:
        return HostFunction(name, function, Context)
    except TypeError as error:
        raise ConfigError(f"the tool {name}: {error}") from None


@dataclass(frozen=True)
class ToolCall:
    """One call from a snippet to a tool, as the `around_tool_call` hook is given it.

        async def audit(call: ToolCall, proceed):
            log.info("%s called %s with %s", call.agent, call.tool, call.arguments)
            return await proceed()

    The hook sees every kind of tool, but not sub-agents, `finish`, `help`, or a call that was
    denied or whose arguments did not fit. Its time counts towards `sandbox_timeout`, and not
    towards the tool's timeout. A replay does not call it.

    `proceed()` gives a plain copy of the result, or raises the tool's exception. Call it again to
    retry, though an approved call runs only once. If an MCP result or a `ToolReturn` has content
    for the snippet's output, it gives a map of `_value`, `_content` and `_images`. Return such a
    map, or a value alone to drop the content.
    """

    agent: str
    """The name of the agent whose snippet made the call."""
    tool: str
    """The name that the snippet called, such as `Orders.total`."""
    arguments: dict[str, Any]
    """A plain copy of the checked arguments, by name. Changing it does not change the call."""
    context: Context
    """The run's context, with this call's `call_id` and deadline."""


Proceed: TypeAlias = Callable[[], Awaitable[Any]]
ToolHook: TypeAlias = Callable[[ToolCall, Proceed], Awaitable[Any]]


def checked_hook(value: object) -> ToolHook | None:
    """Return a value that was given for `around_tool_call`, or raise `ConfigError`."""
    if value is None:
        return None
    wanted = "around_tool_call must be an async function of (call, proceed)"
    if not callable(value) or isinstance(value, type):
        raise ConfigError(f"{wanted}, not {value!r}")
    candidates = (value, inspect.unwrap(value), type(value).__call__)
    if not any(map(inspect.iscoroutinefunction, candidates)):
        raise ConfigError(f"{wanted}: define it with `async def`, so that it can await proceed()")
    try:
        inspect.signature(value, follow_wrapped=False).bind("call", "proceed")
    except TypeError as error:
        raise ConfigError(f"{wanted}: {error}") from None
    return cast(ToolHook, value)
