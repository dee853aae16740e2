"""The conversations behind the magics, and the settings that each cell gives them."""

from collections.abc import Mapping
from typing import Any

from orchestrator._api.chat import Chat
from orchestrator._api.front_ends import read_spec, redefine, runtime_of
from orchestrator._api.orchestrator import Orchestrator
from orchestrator._notebook.magics.frames import input_for_pandas
from orchestrator._notebook.magics.options import Options
from orchestrator._records.errors import ConfigError, require_extra
from orchestrator._spec.reading.agent_spec import AgentSpec

_KEPT_BY_SCRIPTS = ("sandbox_memory", "sandbox_disk", "setup", "modules", "timezone")
"""Variables can depend on these, so a cell that says nothing of one leaves it as it is."""


class CellChat:
    """One language's sandbox, or one agent's conversation, from its first cell to a `--reset`.

    Args:
        orchestrator: Runs the chat.
        language: The sandbox's language, or `None` for a conversation with an agent.
    """

    def __init__(self, orchestrator: Orchestrator, language: str | None) -> None:
        self._orchestrator = orchestrator
        self._language = language
        self._chat: Chat | None = None
        self._kept: dict[str, Any] = {}
        """The settings of earlier cells that still hold."""

    async def prepare(
        self, agent: Any, options: Options, inputs: Mapping[str, Any]
    ) -> tuple[Chat, list[str]]:
        """Give the chat a cell's agent and settings. Also return the variables that this loses."""
        fixed: dict[str, Any] = {"binding_scope": "conversation", "idle_timeout": None}
        if self._language:
            fixed["language"] = self._language
        own = self._read(agent, fixed, options)
        kept = self._lasting_settings(own, options)
        may_take_frames = own.config.language == "python" and "dataframes" not in own.own_settings
        if may_take_frames and "dataframes" not in kept and (name := input_for_pandas(inputs)):
            require_extra("data", f"-i {name}", "pandas", "pyarrow")
            kept["dataframes"] = True
        settings = fixed | kept | _settings_of_one_cell(options)
        if self._language is None:
            # An agent's own list is not kept, so that a module which is taken off it is refused.
            settings["allow_imports"] = _union(own.config.allow_imports, kept["allow_imports"])
            self._check_model(agent, settings, options)
        previous = self._chat
        is_new = options.reset or not previous
        chat = previous if previous and not is_new else await self._start(agent, settings, own)
        try:
            lost = await redefine(self._orchestrator, chat, agent, **settings)
        except BaseException as error:
            if is_new:
                await chat.stop()
            if isinstance(error, ConfigError):
                raise _naming_the_option(error, options) from None
            raise
        self._chat, self._kept = chat, kept
        if previous and is_new:
            await previous.stop()
        return chat, lost

    def _read(self, agent: Any, settings: dict[str, Any], options: Options) -> AgentSpec:
        try:
            spec = read_spec(self._orchestrator, agent, settings)
        except ConfigError as error:
            if self._language and options.agent:
                raise ConfigError(f"--agent {options.agent}: {error}") from None
            raise
        if options.for_python_only and spec.config.language != "python":
            advice = "use %%pysandbox" if self._language else f'give {spec.name} language="python"'
            raise ConfigError(f"{options.for_python_only} is only for Python: {advice}")
        return spec

    def _lasting_settings(self, own: AgentSpec, options: Options) -> dict[str, Any]:
        kept = {"allow_imports": ()} | ({} if options.reset else self._kept)
        settings: dict[str, Any] = dict(kept)
        if self._language:
            given = own.own_settings.intersection(_KEPT_BY_SCRIPTS)
            settings |= {name: getattr(own.config, name) for name in given}
        if options.sandbox_memory:
            settings["sandbox_memory"] = options.sandbox_memory
        if options.timezone:
            settings["timezone"] = options.timezone
        if own.config.language == "python":
            of_the_agent = own.config.allow_imports if self._language else ()
            settings["allow_imports"] = _union(kept["allow_imports"], of_the_agent, options.imports)
            if options.dataframes:
                require_extra("data", "--dataframes", "pandas", "pyarrow")
            if options.dataframes or own.config.dataframes:
                settings["dataframes"] = True
        return settings

    def _check_model(self, agent: Any, settings: dict[str, Any], options: Options) -> None:
        if options.model and (spec := read_spec(self._orchestrator, agent, settings)).uses_model:
            try:
                runtime_of(self._orchestrator).models.model_for(spec)
            except ConfigError as error:
                raise ConfigError(f"--model {options.model}: {_one_line(error)}") from None

    async def _start(self, agent: Any, settings: dict[str, Any], own: AgentSpec) -> Chat:
        # The host holds the sandbox's saved variables, and a value twice while it crosses.
        memory, limit = settings.get("sandbox_memory"), own.config.max_tree_memory
        if memory and limit and "max_tree_memory" not in own.own_settings:
            settings = settings | {"max_tree_memory": max(limit, 2 * memory)}
        chat: Chat = await self._orchestrator.start(agent, **settings)
        return chat


def _settings_of_one_cell(options: Options) -> dict[str, Any]:
    given = {"sandbox_timeout": options.timeout, "model": options.model}
    return {name: value for name, value in given.items() if value}


def _union(*lists: Any) -> tuple[str, ...]:
    return tuple(sorted({name for names in lists for name in names}))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _naming_the_option(error: ConfigError, options: Options) -> ConfigError:
    if any(f"allow_imports names '{name}'" in str(error) for name in options.imports):
        problem = _one_line(error).partition("allow_imports names ")[2]
        return ConfigError(f"--import names {problem}")
    if options.sandbox_memory and "more memory" in str(error):
        return ConfigError(f"--sandbox-memory: {_one_line(error)}")
    return error
