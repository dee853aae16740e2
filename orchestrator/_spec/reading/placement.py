"""Where a sub-agent runs, if it has been given a queue."""

from dataclasses import dataclass
from typing import Any

from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.options import portable


@dataclass(frozen=True)
class Placement:
    """A queue, and the settings with which its worker configures the agent as the caller would."""

    queue: str
    base: dict[str, Any]
    """The orchestrator's settings, which the agent's own override."""
    keywords: dict[str, Any]
    """The settings that override the agent's own."""
    dataframes: bool = False
    """Whether DataFrames cross the queue as themselves, because the agent or its caller asked."""


def place(
    agent: str, queue: str, base: dict[str, Any], keywords: dict[str, Any], dataframes: bool
) -> Placement:
    check_queue(queue, f"the queue for {agent}")
    if not isinstance(keywords.get("model"), str | None):
        raise ConfigError(
            f"a Model object cannot go to the worker that runs {agent}: give the model's name, "
            "or put the object in the agent's own Config"
        )
    if (base | keywords).get("history_processor") is not None:
        raise ConfigError(
            f"a history_processor cannot go to the worker that runs {agent}: put it in the Config "
            "of each agent that needs it, and not in the orchestrator's or among the keywords"
        )
    return Placement(queue, _for_worker(base), _for_worker(keywords), dataframes)


def check_queue(queue: object, what: str) -> None:
    if not (isinstance(queue, str) and queue.strip() and queue.isprintable()):
        raise ConfigError(f"{what} must be a name, not {queue!r}")


def _for_worker(settings: dict[str, Any]) -> dict[str, Any]:
    # A Model object cannot be sent, and the settings that were written for it stay behind with it.
    is_named = isinstance(settings.get("model"), str | None)
    names = ("model", "model_settings") if is_named else ()
    settings = {name: value for name, value in settings.items() if name != "history_processor"}
    return portable(settings) | {name: settings[name] for name in names if name in settings}
