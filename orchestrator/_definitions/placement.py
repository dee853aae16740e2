"""An agent that runs on a worker, as its caller knows it."""

from dataclasses import dataclass
from typing import Any

from orchestrator._definitions.errors import ConfigError
from orchestrator._definitions.saved import portable


@dataclass(frozen=True)
class Placement:
    """The worker layers these settings as the caller's own process would have."""

    queue: str
    base: dict[str, Any]
    """The orchestrator's."""
    keywords: dict[str, Any]
    """Those that go over the agent's own."""


class Arguments(dict[str, Any]):
    """A contract's checked arguments. A worker gets them as `written`, and checks them again."""

    written: tuple[list[Any], dict[str, Any]]


def place(agent: str, queue: str, base: dict[str, Any], keywords: dict[str, Any]) -> Placement:
    check_queue(queue, f"the queue for {agent}")
    if not isinstance(keywords.get("model"), str | None):
        raise ConfigError(
            f"a Model object cannot go to the worker that runs {agent}: give the model's name, "
            "or put the object in the agent's own Config"
        )
    return Placement(queue, _for_worker(base), _for_worker(keywords))


def check_queue(queue: object, what: str) -> None:
    if not (isinstance(queue, str) and queue.strip() and queue.isprintable()):
        raise ConfigError(f"{what} must be a name, not {queue!r}")


def needs_temporal(agent: str) -> ConfigError:
    return ConfigError(
        f'{agent} is to run on a queue, which needs Orchestrator(temporal="HOST:PORT", store=URL), '
        "or the command's --temporal and --store"
    )


def _for_worker(settings: dict[str, Any]) -> dict[str, Any]:
    # A Model object stays behind, and so do the settings that were written for it.
    is_named = isinstance(settings.get("model"), str | None)
    names = ("model", "model_settings") if is_named else ()
    return portable(settings) | {name: settings[name] for name in names if name in settings}
