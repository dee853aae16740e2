"""What a model is told about a snippet that it wrote."""

from typing import Any

from orchestrator._definitions.config import Config
from orchestrator._definitions.text import as_json, cut
from orchestrator._definitions.trace import Node
from orchestrator._display.text import one_line
from orchestrator._runtime.workbench import KILLED, Snippet

_CALLS_SHOWN = 20
_CALL_LENGTH = 200


def report(snippet: Snippet, config: Config) -> str:
    result = snippet.result
    problem = f"Error ({result.error.kind}): {failure(snippet)}" if result.error else None
    told = wording(problem, result.value, snippet.node, config.max_message_length)
    return f"{_lost(result.lost)}\n{told}" if result.lost and not result.error else told


def wording(problem: str | None, value: Any, snippet: Node, limit: int | None) -> str:
    # The error or the value comes first, so that a flood of output cannot crowd it out.
    parts = [problem] if problem else [] if value is None else [f"Value: {as_json(value, limit)}"]
    if snippet.output:
        parts.append(f"Output:\n{snippet.output}")
    if not parts:
        names = ", ".join(snippet.details["assigned"])
        parts = [f"The snippet returned and printed nothing.{names and f' It set {names}.'}"]
    return cut("\n".join(parts), limit)


def failure(snippet: Snippet) -> str:
    """The error; and after a kill, where that leaves things."""
    error = snippet.result.error
    assert error
    lines = [str(error)]
    if error.kind in KILLED:
        calls = snippet.node.children
        lines = [f"{error}. It was killed, with all that it had set going."]
        lines += _calls("Finished first", [c for c in calls if c.status != "cancelled"])
        lines += _calls("Stopped unfinished", [c for c in calls if c.status == "cancelled"])
        lines.append("Variables that hold data are as they were before this snippet.")
    if snippet.result.lost:
        lines.append(_lost(snippet.result.lost))
    return "\n".join(lines)


def _lost(names: list[str]) -> str:
    return f"Lost with the sandbox's process, so define them again: {', '.join(names)}."


def _calls(heading: str, calls: list[Node]) -> list[str]:
    lines = [
        f"- {call.name} {one_line(call.input, _CALL_LENGTH)}"
        + (f" -> {one_line(call.result, _CALL_LENGTH)}" if call.result else "")
        for call in calls[:_CALLS_SHOWN]
    ]
    if len(calls) > _CALLS_SHOWN:
        lines.append(f"- and {len(calls) - _CALLS_SHOWN} more")
    return [f"{heading}:", *lines] if calls else []
