"""Holds an orchestrator to `max_concurrent_requests`."""

import logging
from collections.abc import Mapping
from typing import TypeAlias

from orchestrator._limits.fair_semaphore import FairSemaphore
from orchestrator._records.errors import ConfigError

RequestBounds: TypeAlias = int | Mapping[str, int | None] | None

SETTING = "max_concurrent_requests"
EVERY_OTHER_MODEL = "*"

logger = logging.getLogger("orchestrator")


def checked_bounds(given: RequestBounds) -> dict[str, int | None]:
    """Return the setting as a map of its own, or raise `ConfigError`."""
    if not isinstance(given, Mapping):
        if not _is_bound(given):
            raise ConfigError(
                f"{SETTING} must be a whole number from 1 up, or a map such as "
                f'{{"openai:gpt-5.4": 8}}, not {given!r}'
            )
        return {EVERY_OTHER_MODEL: given}
    for key, bound in given.items():
        if not isinstance(key, str) or not key:
            raise ConfigError(
                f'the keys of {SETTING} are names such as "openai:gpt-5.4", not {key!r}. For a '
                "Model object, use its model_id."
            )
        if "*" in key and key != EVERY_OTHER_MODEL:
            raise ConfigError(
                f"{SETTING} takes no patterns such as {key!r}. A provider's name, such as "
                '"openai", covers its models, and "*" covers every other model.'
            )
        if not _is_bound(bound):
            raise ConfigError(
                f"{SETTING}[{key!r}] must be a whole number from 1 up, or None, not {bound!r}"
            )
    return dict(given)


def _is_bound(value: object) -> bool:
    return value is None or (type(value) is int and value > 0)


class RequestSlots:
    """Keeps one semaphore for each key of the setting. The models that match a key share it."""

    def __init__(self, bounds: Mapping[str, int | None]) -> None:
        self._slots = {key: FairSemaphore(n) if n else None for key, n in bounds.items()}
        self._unmatched_keys = list(bounds)
        self._reported_models: set[str] = set()

    def for_model(self, given_as: str | None, provider: str, name: str) -> FairSemaphore | None:
        """Return the semaphore of the most specific key that a model matches, if it has a bound."""
        full_name = f"{provider}:{name}"
        for key in (given_as, full_name, name, provider, EVERY_OTHER_MODEL):
            if key is not None and key in self._slots:
                if key in self._unmatched_keys:
                    self._unmatched_keys.remove(key)
                return self._slots[key]
        self._report_unbounded(full_name)
        return None

    def _report_unbounded(self, model: str) -> None:
        # This is no error, because the key may be meant for an agent that has not run yet.
        if self._unmatched_keys and model not in self._reported_models:
            self._reported_models.add(model)
            keys = ", ".join(map(repr, self._unmatched_keys))
            logger.warning(
                "%s has no bound for the model '%s', and no model has matched %s so far. Correct "
                "the key, or give this model the bound None.",
                SETTING,
                model,
                keys,
            )
