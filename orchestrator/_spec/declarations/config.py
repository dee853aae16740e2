"""An agent's settings."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import Field, field_validator

from orchestrator._spec.declarations.native_tools import checked_native_tools
from orchestrator._spec.settings import Count, Positive, Seconds, Settings
from sandbox import Limits
from sandbox.embedding import check_timezone

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage
    from pydantic_ai.models import Model
    from pydantic_ai.native_tools import AbstractNativeTool

    ModelOrName: TypeAlias = Model[Any] | str
    NativeTool: TypeAlias = AbstractNativeTool
    HistoryProcessor: TypeAlias = Callable[
        [list[ModelMessage]], Sequence[ModelMessage] | Awaitable[Sequence[ModelMessage]]
    ]
else:
    ModelOrName = Any  # pydantic-ai takes over a second to import, and scripts have no use for it
    HistoryProcessor = NativeTool = Any

NOT_STORED = "(a function that was not stored)"
"""What a store keeps in place of a `history_processor`, so that `resume` can ask for it."""


class Config(Settings):
    """An agent's settings. Times are in seconds, and `None` lifts a limit.

        Orchestrator(Config(model="openai:gpt-5.4", language="python"))

    Settings come in layers: these defaults, `ORCHESTRATOR_MODEL`, the orchestrator's `Config`, the
    agent's, and last the keywords of the call that starts it. Only the fields that a layer was
    given override the layers before it.

    Raises:
        ConfigError: A setting is unknown, or its value is not valid.
    """

    model: ModelOrName | None = None
    """A pydantic-ai model name, such as `"openai:gpt-5.4"`, or a `Model`."""
    model_settings: Mapping[str, Any] | None = None
    """pydantic-ai's settings for each request, such as `temperature`.

    `max_retries` is how often a failed request is sent again. A `max_retries` on an OpenAI or
    Anthropic client gives that number too, but Google's `retry_options` do not. An SDK that cannot
    turn its retries off, such as Bedrock's, keeps those and gets no others. A `Model` class of your
    own that has no `provider` is not retried.
    """
    language: Literal["lua", "python"] | None = "lua"
    """The language of its snippets, or `None` for an agent that runs no code."""
    protocol: Literal["tools", "text"] = "tools"
    """`"text"` takes code from fenced blocks in the reply, for models without tool calls.

    The blocks that are tagged with the language run in order, until one fails. If none is tagged,
    the untagged ones run. Blocks inside `<think>` are ignored, and none runs if the last was cut
    off. A reply ends where the model begins to make up a block's output.
    """
    tool_docs: Literal["full", "on_demand"] = "full"
    """`"on_demand"` gives each tool one line of the prompt, and `help(name)` gives the rest."""
    sandbox_timeout: Seconds | None = Limits.timeout
    """The wall-clock time for one snippet, with all that it waits on.

    Checking an answer against `returns` has the same limit.
    """
    sandbox_memory: Annotated[int, Field(ge=2**20, lt=2**62)] | None = Limits.memory
    """The bytes of memory that its sandbox may use."""
    allow_imports: tuple[str, ...] = ()
    """Modules that Python snippets may import, beyond the standard ones.

    A package brings the packages that it requires, as seaborn does matplotlib.
    """
    isolation: Literal["kernel", "process"] = "kernel"
    """`"process"` goes without the kernel's confinement, and so does not contain hostile code."""
    binding_scope: Literal["iteration", "turn", "conversation"] = "turn"
    """Whether variables last for one snippet, for one turn or for the whole conversation."""
    max_iterations: Positive | None = 10
    """How many successful steps a turn may take."""
    max_retries: Count | None = 3
    """How many more tries the model gets, in a row, after a step has failed."""
    max_message_length: Positive | None = 40_000
    """How many characters of a result the model is shown. Variables stay whole."""
    max_sub_agents: Positive | None = 10
    """How many long-lived sub-agents it may have at once, and how many tasks in one `parallel`."""
    sub_agent_idle_timeout: Seconds | None = 1800
    """Stops the sub-agents that it starts after this long idle. It overrides their own setting."""
    idle_timeout: Seconds | None = None
    """Stops this agent after this long idle, if it is a chat or a long-lived sub-agent."""
    max_depth: Count | None = 4
    """How many levels of sub-agents there may be below the root."""
    max_tree_agents: Count | None = 1000
    """How many sub-agents may be started, at any depth, in one turn of the root."""
    max_tree_memory: Annotated[int, Field(ge=2**20)] | None = 256 * 2**20
    """The bytes of memory that the host may hold for it and all the agents below it."""
    sandbox_disk: Annotated[int, Field(ge=2**20, lt=2**62)] | None = Limits.disk
    """The bytes that the files in its working folder may take, if it has one."""
    dataframes: bool = False
    """Whether its Python can import pandas and numpy, and has DataFrames cross as themselves."""
    vision: bool = True
    """Whether its model is sent the images that snippets show. Turn it off if it cannot see."""
    max_concurrent_calls: Annotated[int, Field(ge=1, le=10_000)] = Limits.max_concurrent_calls
    """How many calls to tools and sub-agents one snippet may have in flight. Any more wait."""
    sandbox_cpu: Seconds | None = None
    """The CPU time for one snippet. Waiting for tools and sub-agents does not count."""
    setup: str | None = None
    """Your own helper code, in its language. Each snippet has what this defines.

    It runs inside the sandbox, so it costs no call to the host. The prompt lists what it and
    `modules` define, with signatures and docstrings or `--` comments, except names that begin with
    `_`. That list is read from the source, so it misses a name that is defined in a loop or under a
    condition. A setup that fails raises `ConfigError`.
    """
    modules: Mapping[str, str] = {}
    """The source of each module that its snippets can `import` or `require`, by its name."""
    compaction: bool = True
    """Whether old outputs are shortened and old turns summarised, to fit the context window.

    A summary has up to a fifth of the room, or 4,000 tokens. One that is cut off is asked for in
    fewer words, twice at most. If none is whole, or the model refuses, an excerpt stands in.

    Hidden reasoning counts, by each response's usage. Claude's thinking blocks are left out once
    anything before them has changed, because Anthropic would refuse them.
    """
    context_window: Annotated[int, Field(ge=1000, strict=True)] | None = None
    """The tokens that a request and its reply may have. With `None`, it is the model's own.

    It is at least 1,000, and has no effect without `compaction`. A message over it is never sent. A
    `FallbackModel` has its smallest model's window. `max_tokens` in `model_settings` is taken off,
    up to half. Sizes are estimated at four bytes a token and 1,500 tokens for each image or file,
    and corrected by the provider's count of the last request.
    """
    history_processor: HistoryProcessor | None = None
    """Your own function, sync or async, from the messages that would be sent to those to send.

    It gets a copy before each request, and also the messages that are about to be summarised.
    Compaction shortens outputs only after it has seen them. If it keeps the history short by
    itself, set `compaction=False`. An output over `max_message_length` has already lost its middle,
    so hide a tool's secrets in `around_tool_call`.

    You may cut the list anywhere, but one for a request must end with a `ModelRequest`. If it does
    not, or the function raises, the turn ends with the cancel `failed`. A function cannot be stored
    or sent to a worker, so for those put it in the agent's own `config`.
    """
    answer_at_max_iterations: bool = False
    """Whether at `max_iterations` the model is asked once more, to answer from what it has.

    No code runs then, and there is no further try. The turn's node has
    `details["reached_max_iterations"]`.
    """
    timezone: str = "UTC"
    """The IANA name of its time zone, such as `"Asia/Tokyo"`. Its model is told the zone.

    Its snippets' local time is in that zone. Set it on the orchestrator to cover sub-agents too.
    """
    native_tools: Sequence[NativeTool] = ()
    """pydantic-ai's tools that the provider runs itself, such as `WebSearchTool()`.

    The model uses them, and snippets cannot. They are untrusted, unless you list
    `tool(WebSearchTool(), untrusted=False)`. They can hold credentials, and are never stored or
    sent to a worker, so put them in the agent's own `config`. Otherwise `resume` asks for those
    that were keywords, and a queue refuses them.
    """

    @field_validator("native_tools", mode="plain")
    @classmethod
    def _check_native_tools(cls, entries: object) -> object:
        return checked_native_tools(entries)

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        return check_timezone(name)

    @field_validator("history_processor")
    @classmethod
    def _check_processor(cls, processor: Any) -> object:
        if isinstance(processor, str) and processor == NOT_STORED:
            raise ValueError(
                "this conversation was started with a history_processor, which a store cannot "
                "keep. Pass it to resume again, or pass None to go on without it"
            )
        try:
            if processor is not None:
                inspect.signature(processor).bind([])
        except TypeError:
            raise ValueError("give a function that takes a list of messages") from None
        except ValueError:
            pass  # some built-in functions have no signature
        return processor

    @field_validator("model")
    @classmethod
    def _check_model(cls, model: object) -> object:
        # A program that has a Model has imported pydantic-ai, so there is no need to import it.
        models = sys.modules.get("pydantic_ai.models")
        if model is None or isinstance(model, str) or (models and isinstance(model, models.Model)):
            return model
        raise ValueError('give a name such as "openai:gpt-5.4", or a pydantic-ai Model')


def fenced_language(config: Config) -> str | None:
    """Return an agent's language, if its model writes code in fenced blocks."""
    return config.language if config.protocol == "text" else None
