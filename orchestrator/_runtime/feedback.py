"""What a model is told about a snippet that it wrote."""

from orchestrator._definitions.config import Config
from orchestrator._definitions.text import as_json, cut
from orchestrator._definitions.trace import Node
from orchestrator._runtime.workbench import KILLED, Snippet

_CALLS_SHOWN = 20
_CALL_LENGTH = 200


def report(snippet: Snippet, config: Config) -> str:
    result, limit = snippet.result, config.max_message_length
    # The error and the value come first, so that a flood of output cannot crowd them out.
    parts = []
    if result.error:
        parts.append(f"Error ({result.error.kind}): {failure(snippet)}")
    elif result.value is not None:
        parts.append(f"Value: {as_json(result.value, limit)}")
    if result.lost and not result.error:
        parts.append(_lost(result.lost))
    if result.output:
        parts.append(f"Output:\n{result.output}")
    if not parts:
        assigned = f" It set {', '.join(result.assigned)}." if result.assigned else ""
        parts.append(f"The snippet ran, and returned and printed nothing.{assigned}")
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
        f"- {call.name} {_brief(call.input)}"
        + (f" -> {_brief(call.result)}" if call.result else "")
        for call in calls[:_CALLS_SHOWN]
    ]
    if len(calls) > _CALLS_SHOWN:
        lines.append(f"- and {len(calls) - _CALLS_SHOWN} more")
    return [f"{heading}:", *lines] if calls else []


def _brief(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _CALL_LENGTH else f"{line[:_CALL_LENGTH]}..."
