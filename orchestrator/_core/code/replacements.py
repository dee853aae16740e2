"""Tells a model once of each replacement of its guest, whoever happened to hear of it first."""

from dataclasses import replace

from orchestrator._model.prompts import feedback
from orchestrator._records.snippet import KILLS
from sandbox import Result
from sandbox.embedding import Replacement


class Replacements:
    """A session reports a replacement in its next result, which may be for a script of the host's.

    And if the model has been told ahead of its snippet, that snippet's result reports it again.
    """

    def __init__(self) -> None:
        self._untold: Replacement | None = None
        self._told: Replacement | None = None
        """What the model knows of, and the next result will report."""

    def notice(self, found: Replacement | None) -> str:
        """Say what the model has yet to be told. `found` is from `Session.prepare`."""
        untold, self._untold = self._untold, None
        if found:
            untold, self._told = _joined(untold, _beyond(found, self._told)), found
        return f"({' '.join(feedback.replacement(*untold, replaced=True))})" if untold else ""

    def for_the_model(self, result: Result) -> Result:
        """Leave out of a snippet's result what the model knows already."""
        told, self._told = self._told, None
        if not told or (result.error and result.error.kind in KILLS):
            return result
        news = _beyond(Replacement(result.lost, result.reset), told)
        lost, reset = news or ([], [])
        return replace(result, lost=lost, reset=reset, replaced=result.replaced and bool(news))

    def note_script(self, result: Result) -> None:
        """Keep for the model what only the host has been told, by the result of its own script."""
        news = self.for_the_model(result)
        if self._untold:
            self._untold = _without(self._untold, result.assigned, result.assigned)
        if news.replaced or news.lost or news.reset:
            found = _without(Replacement(news.lost, news.reset), result.assigned, result.assigned)
            self._untold = _joined(self._untold, found)


def _beyond(found: Replacement, told: Replacement | None) -> Replacement | None:
    if not told:
        return found
    news = _without(found, told.lost, told.reset)
    return news if news.lost or news.reset else None


def _without(found: Replacement, lost: list[str], reset: list[str]) -> Replacement:
    return Replacement(sorted({*found.lost} - {*lost}), sorted({*found.reset} - {*reset}))


def _joined(one: Replacement | None, other: Replacement | None) -> Replacement | None:
    if not (one and other):
        return one or other
    return Replacement(sorted({*one.lost, *other.lost}), sorted({*one.reset, *other.reset}))
