"""What a model is told about a snippet that it wrote."""

from dataclasses import replace
from typing import Any

from orchestrator._display.text import one_line
from orchestrator._records.snippet import ExecutedSnippet
from orchestrator._records.text import as_json, cut
from orchestrator._records.trace import INTERRUPTED, Node
from orchestrator._spec.config import Config

_CALLS_SHOWN = 20
_CALLS_SHOWN_AFTER_A_CRASH = 100
_CALL_LENGTH = 200
_AS_BEFORE = "Variables that hold data are as they were before this snippet."


def report(snippet: ExecutedSnippet, config: Config) -> str:
    result = snippet.result
    problem = f"Error ({result.error.kind}): {failure(snippet)}" if result.error else None
    told = describe_result(problem, result.value, snippet.node, config.max_message_length)
    return f"{_lost(result.lost)}\n{told}" if result.lost and not result.error else told


def describe_result(problem: str | None, value: Any, snippet: Node, limit: int | None) -> str:
    # The error or the value comes first, so that a flood of output cannot crowd it out.
    parts = [problem] if problem else [] if value is None else [f"Value: {as_json(value, limit)}"]
    if snippet.output:
        parts.append(f"Output:\n{snippet.output}")
    if not parts:
        names = ", ".join(snippet.details["assigned"])
        parts = [f"The snippet returned and printed nothing.{names and f' It set {names}.'}"]
    return cut("\n".join(parts), limit)


def failure(snippet: ExecutedSnippet) -> str:
    """Describe a snippet's error. After a kill, also say which calls finished and what was lost."""
    error = snippet.result.error
    assert error
    lines = [str(error)]
    if snippet.was_killed:
        calls = snippet.node.children
        lines = [f"{error}. It was killed, with all that it had set going."]
        lines += _calls("Finished first", [c for c in calls if c.status != "cancelled"])
        lines += _calls("Stopped unfinished", [c for c in calls if c.status == "cancelled"])
        lines.append(_AS_BEFORE)
    if snippet.result.lost:
        lines.append(_lost(snippet.result.lost))
    return "\n".join(lines)


def interruption(nodes: list[Node], keeps_variables: bool) -> str:
    """Say what had been done in a step that a crash cut short."""
    calls = [c for node in nodes for c in (node.children if node.kind == "snippet" else [node])]
    finished = [call for call in calls if not _was_cut_short(call)]
    begun = [call for call in calls if _was_cut_short(call)]
    lines = [
        "Error (interrupted): the host crashed while this was running. It was not run again, since "
        "its calls may have had effects.",
        *_calls("Finished first", finished, _CALLS_SHOWN_AFTER_A_CRASH),
        *_unfinished("Begun, and may or may not have had effect", begun),
    ]
    if omitted := sum(node.omitted for node in nodes):
        lines.append(f"It made {omitted:,} more calls after those.")
    lines += [] if calls else ["It had made no call."]
    return "\n".join([*lines, _AS_BEFORE] if keeps_variables else lines)


def lost_messages(turns: list[Node]) -> str:
    heading = "A crash came before your sub-agents had finished these, and they were not sent again"
    return "\n".join(_unfinished(heading, turns))


def _unfinished(heading: str, calls: list[Node]) -> list[str]:
    return _calls(heading, [replace(call, result="") for call in calls], _CALLS_SHOWN_AFTER_A_CRASH)


def _was_cut_short(call: Node) -> bool:
    return call.error == INTERRUPTED or call.status in ("running", "cancelled")


def _lost(names: list[str]) -> str:
    return f"Lost with the sandbox's process, so define them again: {', '.join(names)}."


def _calls(heading: str, calls: list[Node], most: int = _CALLS_SHOWN) -> list[str]:
    lines = [f"- {_call(call)}" for call in calls[:most]]
    if len(calls) > most:
        lines.append(f"- and {len(calls) - most} more, the last being {_call(calls[-1])}")
    return [f"{heading}:", *lines] if calls else []


def _call(call: Node) -> str:
    result = f" -> {one_line(call.result, _CALL_LENGTH)}" if call.result else ""
    return f"{call.name} {one_line(call.input, _CALL_LENGTH)}{result}"
