"""`Agent`, which users subclass or define from data, and `delegate_to`, which lists a sub-agent."""

import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Never, Self, TypeAlias, TypeVar, overload

from orchestrator._records.bounds import MAX_AGENT_NAME_LENGTH
from orchestrator._records.errors import ConfigError
from orchestrator._records.outcome import ResultT
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.budget import Budget
from orchestrator._spec.declarations.config import Config, ModelOrName
from orchestrator._spec.declarations.contracts import BoundContract
from orchestrator._spec.declarations.tools import Tool, tool_from
from orchestrator._spec.settings import Settings, did_you_mean
from orchestrator._spec.validation.schema import schema_of
from sandbox.embedding import check_name, sendable, without_marks

T = TypeVar("T")

RESERVED = ("AgentTool", "finish")
_FIELDS = ("tools", "agents", "returns", "config", "budget")

if TYPE_CHECKING:
    from pydantic_ai.agent import AbstractAgent

    AnyPydanticAIAgent: TypeAlias = AbstractAgent[Any, Any]

    class _WithResultType(Generic[ResultT]): ...

else:
    AnyPydanticAIAgent = Any  # pydantic-ai takes over a second to import

    # With `Generic` among Agent's bases, Python would refuse `class Mine(Generic[T], Agent)`.
    class _WithResultType:
        __class_getitem__ = classmethod(types.GenericAlias)


class Agent(_WithResultType[ResultT]):
    """Subclass this to define an agent. The subclass's docstring is the agent's instruction.

        class Seller(Agent[Quote]):
            "You quote prices."
            tools = [price_of]

    `Agent[Quote]` means the same as `returns = Quote`, and type checkers understand it too.

    A subclass may define these methods. Each may be sync or async, and may take a `Context`.

    - `handle(self, task)` does the agent's work, in place of a model.
    - `instructions(self)` gives text that is added to the docstring at each turn. Plain text can
      stand in place of the method.
    - `guard(self, code)` sees each snippet first, and denies it by returning a reason.
    - `check_result(self, result)` sees each answer, and sends the model back by returning a reason.

    `instructions` may be a property, or return `None`. If the class has no docstring and they are
    plain text, a caller's model is shown their first paragraph. An `instructions` or `check_result`
    that is anything else raises `ConfigError`. A budget's `timeout` covers those two, and
    `sandbox_timeout` does not.
    """

    tools: Sequence[Any] = ()
    """Functions, under their own names, and objects, whose methods go under their class's name."""
    agents: Sequence["AgentLike | CallSite | AnyPydanticAIAgent"] = ()
    """The only sub-agents that this agent can call."""
    returns: Any = None
    """The shape of the result. Without it, the result is text or whatever `finish` is given."""
    budget: Budget | None = None
    """A limit on all that this agent delegates in one turn."""
    config: Config | None = None
    """The agent's own settings, which override the orchestrator's."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        declared = _result_type(cls)
        if "returns" not in vars(cls) and declared is not Any and not _variables_in(declared):
            cls.returns = declared

    @overload
    @classmethod
    def define(
        cls,
        name: str,
        instructions: str,
        *,
        tools: Sequence[Any] | None = None,
        agents: Sequence[Any] | None = None,
        returns: type[T],
        config: Config | Mapping[str, Any] | None = None,
        budget: Budget | Mapping[str, Any] | None = None,
    ) -> "type[Agent[T]]": ...
    @overload
    @classmethod
    def define(
        cls,
        name: str,
        instructions: str,
        *,
        tools: Sequence[Any] | None = None,
        agents: Sequence[Any] | None = None,
        returns: None = None,
        config: Config | Mapping[str, Any] | None = None,
        budget: Budget | Mapping[str, Any] | None = None,
    ) -> "type[Self]": ...
    @overload
    @classmethod
    def define(
        cls,
        name: str,
        instructions: str,
        *,
        tools: Sequence[Any] | None = None,
        agents: Sequence[Any] | None = None,
        returns: Any,
        config: Config | Mapping[str, Any] | None = None,
        budget: Budget | Mapping[str, Any] | None = None,
    ) -> "type[Agent[Any]]": ...
    @classmethod
    def define(
        cls,
        name: str,
        instructions: str,
        *,
        tools: Sequence[Any] | None = None,
        agents: Sequence[Any] | None = None,
        returns: Any = None,
        config: Config | Mapping[str, Any] | None = None,
        budget: Budget | Mapping[str, Any] | None = None,
        **unknown: Never,
    ) -> "type[Agent[Any]]":
        """Make an agent from data, such as a row of a database.

            Support = Agent.define(row["name"], row["prompt"], tools=[lookup], config=row["config"])

        The result is a subclass of the class that this is called on. It inherits that class's
        methods and contracts, and each option that is left out or `None`.

        The name may have 100 characters, and cannot be a keyword of either language. A store keeps
        only the name, so define the agent again before `resume`. A worker runs its own definition
        of that name, so call this in the worker's file and give the class a name at the top level.
        For instructions that change while a worker runs, use an `instructions` method.

        Args:
            name: The agent's name. Snippets write it, so it must be an ASCII identifier.
            instructions: What its model is told. This becomes its docstring.
            tools: Its tools.
            agents: Its sub-agents.
            returns: The shape of its result, such as a pydantic model or a JSON Schema.
            config: A `Config`, or a mapping of its settings.
            budget: A `Budget`, or a mapping of its limits.

        Returns:
            A class that can be used wherever one that was written by hand can.

        Raises:
            ConfigError: The name, the instructions or an option is not valid.
        """
        # A worker serves the classes of its own file, so the class belongs to the caller's module.
        module = sys._getframe(1).f_globals.get("__name__", cls.__module__)
        fields = {"tools": tools, "agents": agents, "returns": returns}
        fields |= {"config": config, "budget": budget, **unknown}
        defined: type[Agent[Any]] = _defined_class(cls, module, name, instructions, fields)
        return defined


def _result_type(agent: type) -> Any:
    """Find the `Quote` in `class Seller(Agent[Quote])`, also through a base that is generic."""
    for base in vars(agent).get("__orig_bases__", ()):
        parent, arguments = typing.get_origin(base), typing.get_args(base)
        if parent is Agent:
            return arguments[0]
        inherited: Any = _result_type(parent) if parent else Any
        if variables := _variables_in(inherited):
            given = dict(zip(getattr(parent, "__parameters__", variables), arguments, strict=False))
            types_given = tuple(given.get(variable, Any) for variable in variables)
            return types_given[0] if inherited in variables else inherited[types_given]
    return Any


def _variables_in(hint: Any) -> tuple[Any, ...]:
    if isinstance(hint, typing.TypeVar):
        return (hint,)
    return getattr(hint, "__parameters__", ()) if typing.get_origin(hint) else ()


AgentLike: TypeAlias = Agent[ResultT] | type[Agent[ResultT]]
AgentOrContract: TypeAlias = AgentLike[ResultT] | BoundContract[ResultT]
ContextSource: TypeAlias = Mapping[str, Any] | Callable[[Context], Mapping[str, Any]]


class CallSite(Settings, title="delegate_to"):
    """What `delegate_to` returns."""

    agent: Any
    alias: str | None = None
    only: str | Sequence[str] | None = None
    exclude: str | Sequence[str] | None = None
    budget: Budget | None = None
    model: Any = None
    model_settings: Mapping[str, Any] | None = None
    context: ContextSource | None = None
    queue: str | None = None


def delegate_to(
    agent: AgentLike | AnyPydanticAIAgent,
    *,
    alias: str | None = None,
    only: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    budget: Budget | None = None,
    model: ModelOrName | None = None,
    model_settings: Mapping[str, Any] | None = None,
    context: ContextSource | None = None,
    queue: str | None = None,
    **unknown: Never,
) -> CallSite:
    """List a sub-agent with options that apply to this caller only. Its class is not changed.

        class Lead(Agent):
            agents = [delegate_to(Summarizer, budget=Budget(max_calls=3))]

    Args:
        agent: The sub-agent, as a class or an instance, or a pydantic-ai agent.
        alias: The name that this caller knows it by, in place of its class's name.
        only: The contracts that this caller may use. It can then send no free-text task.
        exclude: The contracts that this caller may not use. It can then send no free-text task.
        budget: A limit on all of this caller's calls to it in one turn.
        model: A model that replaces its own, and drops that model's settings.
        model_settings: Settings for `model` or, without that, to lay over its own.
        context: Values to lay over the caller's context, or a function of it that returns them.
        queue: Has a worker that serves this queue run it.

    Returns:
        An entry for an agent's `agents`.

    Raises:
        ConfigError: An option is unknown, or its value is not valid.
    """
    return CallSite(
        agent=agent,
        alias=alias,
        only=only,
        exclude=exclude,
        budget=budget,
        model=model,
        model_settings=model_settings,
        context=context,
        queue=queue,
        **unknown,
    )


def listed_tool(listed: object) -> Tool:
    """Read one entry of an agent's `tools`."""
    entry = without_marks(listed)
    if isinstance(entry, Agent) or (isinstance(entry, type) and issubclass(entry, Agent)):
        raise ConfigError(f"{entry!r} is an agent: list it in `agents`, not in `tools`")
    return tool_from(listed)


def _defined_class(
    base: type, module: str, name: object, instructions: object, fields: Mapping[str, Any]
) -> Any:
    """Return a subclass of `base`. A field that is `None` is inherited."""
    name = _checked_name(name)
    try:
        members = {"__module__": module, "__doc__": _docstring(instructions)} | {
            field: _checked(field, value)
            for field, value in fields.items()
            if value is not None or field not in _FIELDS
        }
    except ConfigError as error:
        raise ConfigError(f"cannot define {name}: {error}") from None
    return types.new_class(name, (base,), exec_body=lambda namespace: namespace.update(members))


def _checked_name(name: object) -> str:
    try:
        if not isinstance(name, str):
            raise ValueError(f"it is {type(name).__name__}, not text")
        if len(name) > MAX_AGENT_NAME_LENGTH:
            raise ValueError(f"it has over {MAX_AGENT_NAME_LENGTH} characters")
        check_name(name, "python")
        check_name(name, "lua")
        if name in RESERVED:
            raise ValueError(f"{name!r} is built in")
    except ValueError as error:
        raise ConfigError(
            f"cannot define an agent with this name: {error}. Snippets write the name, so use "
            "ASCII letters, digits and underscores, as in 'RefundDesk'."
        ) from None
    return name


def _docstring(instructions: object) -> str:
    if not isinstance(instructions, str):
        raise ConfigError(f"instructions must be text, not {type(instructions).__name__}")
    if not instructions.strip():
        raise ConfigError("its instructions are blank")
    # A docstring loses the indentation of all but its first line, which would flatten a list.
    return sendable(instructions if instructions[0].isspace() else f"\n{instructions}")


def _checked(field: str, value: Any) -> Any:
    match field:
        case "config":
            return _settings(field, value, Config)
        case "budget":
            return _settings(field, value, Budget)
        case "returns":
            if isinstance(value, str | bytes):  # text would be evaluated as a type hint
                raise ConfigError("returns cannot be text: parse a JSON Schema with json.loads")
            schema_of(value, "returns")
            return value
        case "tools" | "agents":
            return _entries(field, value)
    raise ConfigError(
        f"Agent.define has no option '{field}'.{did_you_mean(field, _FIELDS)} "
        f"Its options are {', '.join(_FIELDS)}."
    )


def _settings(field: str, value: Any, kind: type[Settings]) -> Settings:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return kind(**value)
    if not isinstance(value, kind):
        raise ConfigError(
            f"{field} must be a {kind.__name__}(...) or a mapping of its fields, not {value!r}"
        )
    return value


def _entries(field: str, value: Any) -> list[Any]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise ConfigError(f"{field} must be a list, not {value!r}")
    for entry in value:
        if entry is None or isinstance(entry, str | Mapping):
            raise ConfigError(
                f"{field} has {entry!r}: look it up, and list the {field[:-1]} itself"
            )
        if field == "tools":
            listed_tool(entry)
    return list(value)
