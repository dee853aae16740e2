"""What a model is told about a snippet that it wrote."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from orchestrator._display.text import one_line
from orchestrator._model.prompts.quoting import cut_quoted, quoted, quoted_after_first_line
from orchestrator._records.approvals import AWAITING_APPROVAL, ApprovalRequest
from orchestrator._records.errors import CancelCall, OutcomeError
from orchestrator._records.reason import Reason
from orchestrator._records.snippet import ExecutedSnippet
from orchestrator._records.text import as_json
from orchestrator._records.trace import CORRECTED, CUT_OFF, INTERRUPTED, WITHHELD, Node
from orchestrator._spec.declarations.config import Config
from sandbox import Media, Result
from sandbox.embedding import cut

_CALLS_SHOWN = 20
_FINISHED_CALLS_SHOWN = 5
_CALLS_SHOWN_AFTER_A_CRASH = 100
_CALL_LENGTH = 200
_NAMES_LENGTH = 2000
_LAST_CALLS = (
    "Do not repeat the calls that finished. In your next snippet, `last_calls()` gives them all, "
    "each with its `name`, its `arguments`, and its whole `result` or `error`."
)
_AS_BEFORE = "Variables, functions and imports are as they were before this snippet."
_REPLACED = "The sandbox has a new process, so modules' settings are back to their defaults."


def report(snippet: ExecutedSnippet, config: Config, is_exposed: bool) -> str:
    result = snippet.result
    problem = (
        f"Error ({result.error.kind}): {failure(snippet, is_exposed)}" if result.error else None
    )
    earlier = "".join(part.output for part in snippet.earlier_parts)
    node = replace(snippet.node, output=earlier + result.output)  # the trace may trim its copy
    told = describe_result(
        problem, snippet.described_value, node, snippet.media, config, is_exposed
    )
    losses = [] if result.error else _losses(result)
    return "\n".join([*corrections(snippet.corrected_calls), *losses, told])


def corrections(calls: Sequence[Node]) -> list[str]:
    return [
        f"A person changed your call to {call.name}, which ran with {call.details[CORRECTED]}."
        for call in calls
    ]


def describe_result(
    problem: str | None,
    value: Any,
    snippet: Node,
    media: Sequence[Media],
    config: Config,
    is_exposed: bool,
) -> str:
    limit, output = config.max_message_length, quoted(snippet.output, is_exposed=is_exposed)
    # Each part gets at least half the room, so that neither can crowd out the other.
    room = limit and max(limit - len(output), limit // 2, 1)
    parts = []
    if problem or value is not None:
        parts.append(cut_quoted(problem, room) if problem else f"Value: {as_json(value, room)}")
    if output:
        room = limit and max(limit - sum(map(len, parts)), limit // 2)
        parts.append(f"Output:\n{cut_quoted(output, room)}")
    parts += on_media(snippet, media, config)
    if not parts:
        names = ", ".join(snippet.details["assigned"])
        return cut(
            f"The snippet returned and printed nothing.{names and f' It set {names}.'}", limit
        )
    return "\n".join(parts)


def on_media(work: Node, media: Sequence[Media], config: Config) -> list[str]:
    """Say how many media a snippet or a sub-agent showed, and how many of them were not kept."""
    lines = []
    if media:
        unseen = "" if config.vision else " They are kept for the user. You cannot see them."
        what = "Images" if all(each.is_image for each in media) else "Media files"
        lines.append(f"{what} shown: {len(media):,}.{unseen}")
    if omitted := sum(node.details.get("omitted_images", 0) for node in work.walk()):
        lines.append(
            f"Images or other media not kept, for their size or their number: {omitted:,}."
        )
    return lines


def failure(snippet: ExecutedSnippet, is_exposed: bool) -> str:
    """Describe a snippet's error. After a kill, also say which calls finished and what was lost."""
    error = snippet.result.error
    assert error
    lines = [quoted_after_first_line(str(error), is_exposed=is_exposed)]
    if snippet.was_killed:
        killed = f"{lines[0]}. It was killed, with all that it had set going."
        lines = [killed, *_progress([*snippet.earlier_parts, snippet.node]), _AS_BEFORE]
    return "\n".join([*lines, *_losses(snippet.result)])


def replacement(lost: list[str], reset: list[str], *, replaced: bool) -> list[str]:
    """Say what is no longer as snippets left it."""
    sentences = {
        "Lost with the sandbox's process, so define them again": lost,
        "These inputs are as they were first given, without any change that you made": reset,
    }
    return [_REPLACED] * replaced + [
        f"{s}: {cut(', '.join(names), _NAMES_LENGTH)}." for s, names in sentences.items() if names
    ]


def _losses(result: Result) -> list[str]:
    return replacement(result.lost, result.reset, replaced=result.replaced)


def early_end(error: BaseException, work: list[Node], keeps_variables: bool) -> str:
    """Say what ended a turn in the middle of a step, and what that step had done by then."""
    progress = _progress(work)
    if isinstance(error, CancelCall) and not progress:
        return f"Not run: {error.reason.message}"
    if isinstance(error, CancelCall | OutcomeError):
        message = quoted_after_first_line(error.reason.message, is_exposed=True)
        cause = f"Error ({error.reason.error}): {message}"
    elif isinstance(error, Exception):
        cause = "Stopped by an error on the host before it finished."
    else:
        cause = "Cancelled before it finished."
    was_killed = any(node.kind == "snippet" and node.status != "ok" for node in work)
    return "\n".join([cause, *progress, *([_AS_BEFORE] if keeps_variables and was_killed else [])])


def task_is_over(error: BaseException | None) -> str:
    """Tell the model to leave a task. `error` is what ended it, or `None` if a crash did."""
    if error is None:
        cause = "A crash interrupted that task."
    elif isinstance(error, OutcomeError):
        cause = f"That task was stopped: {error.reason.message}"
    elif isinstance(error, Exception):
        cause = "An error on the host ended that task."
    else:
        cause = "That task was cancelled."
    return f"({cause} Do not go on with it unless asked to.)"


def interruption(nodes: list[Node], keeps_variables: bool) -> str:
    """Say what had been done in a step that a crash cut short."""
    calls = calls_in(nodes)
    begun = [call for call in calls if _was_cut_short(call)]
    lines = [
        "Error (interrupted): the host crashed while this was running. It was not run again, since "
        "its calls may have had effects.",
        *_finished(nodes),
        *_unfinished("Begun, and may or may not have had effect", begun),
        *cut_off_calls([below for call in begun for below in call.children]),
        *_finished_inside(begun),
        *_on_last_calls(nodes),
    ]
    lines += _calls_not_kept(nodes)
    lines += [] if calls else ["It had made no call."]
    return "\n".join([*lines, _AS_BEFORE] if keeps_variables else lines)


def denied_by_a_new_task(
    pending: list[ApprovalRequest], work: list[Node], keeps_variables: bool
) -> str:
    """Say what had been done in a step that was waiting for a person when another task came."""
    waiting = [  # a sub-agent's arguments could bring untrusted text to a model that has had none
        f"- {each.tool}" + ("" if each.exposed_by else f" {as_json(each.arguments, _CALL_LENGTH)}")
        for each in pending
    ]
    stopped = [call for call in calls_in(work) if _was_cut_short(call)]
    lines = [
        "Error (denied): this was waiting for a person, and a new message came instead. So it was "
        "stopped, and these calls were denied and never made:",
        *waiting[:_CALLS_SHOWN],
        *([f"- and {more} more"] if (more := len(waiting) - _CALLS_SHOWN) > 0 else []),
        *_finished(work),
        *_finished_inside(stopped),
        *_on_last_calls(work),
    ]
    return "\n".join([*lines, _AS_BEFORE] if keeps_variables else lines)


def without_unfinished_calls(work: list[Node]) -> list[Node]:
    """Leave out the calls that are made again when a turn resumes, and so get new nodes."""
    return [
        replace(node, children=without_unfinished_calls(node.children))
        if node.kind == "snippet"
        else node
        for node in work
        if node.kind == "snippet" or CORRECTED in node.details or not _was_cut_short(node)
    ]


def unfinished_snippet(work: list[Node]) -> list[Node]:
    """Return the nodes of the snippet that was under way: one for each pause or crash in it."""
    parts = takewhile(lambda node: node.kind == "snippet" and _was_cut_short(node), reversed(work))
    return list(parts)[::-1]


def lost_messages(turns: list[Node]) -> str:
    heading = "A crash came before your sub-agents had finished these, and they were not sent again"
    return "\n".join(_unfinished(heading, turns))


def cut_off_calls(work: Sequence[Node]) -> list[str]:
    """Warn of the approved calls, at any depth, that were stopped after they had begun."""
    names = [
        node.name
        for each in work
        for node in each.walk()
        if node.details.get("approved") and _was_cut_short(node) and node.error != AWAITING_APPROVAL
    ]
    return [
        f"The approved call to {name} was cut off. {CUT_OFF}"
        for name in list(dict.fromkeys(names))[:_CALLS_SHOWN]
    ]


def with_cut_off_calls(reason: Reason, trace: Node | None) -> Reason:
    """Add that warning to the reason for which a whole turn was stopped."""
    lines = [line for line in cut_off_calls([trace] if trace else []) if line not in reason.message]
    return replace(reason, message=" ".join([reason.message, *lines])) if lines else reason


def _progress(work: list[Node]) -> list[str]:
    """List the calls of work that was stopped, so that a model does not repeat their effects."""
    calls = calls_in(work)
    stopped = [call for call in calls if _was_cut_short(call)]
    return [
        *_finished(work),
        *_calls("Stopped unfinished", [replace(call, result="") for call in stopped]),
        *cut_off_calls(stopped),
        *_finished_inside(stopped),
        *_on_last_calls(work),
        *_calls_not_kept(work),
    ]


def _finished(work: list[Node]) -> list[str]:
    calls = [call for call in calls_in(work) if not _was_cut_short(call)]
    shown = _FINISHED_CALLS_SHOWN if _on_last_calls(work) else _CALLS_SHOWN_AFTER_A_CRASH
    return _calls("Finished first", calls, shown)


def _on_last_calls(work: list[Node]) -> list[str]:
    """Point to `last_calls`, which has only the calls that a snippet made."""
    has_snippet = any(node.kind == "snippet" for node in work)
    has_finished_calls = not all(map(_was_cut_short, calls_in(work)))
    return [_LAST_CALLS] if has_snippet and has_finished_calls else []


def calls_in(work: list[Node]) -> list[Node]:
    """List the calls to tools and agents in `work`, and those that its snippets made."""
    nodes = [
        each for node in work for each in (node.children if node.kind == "snippet" else [node])
    ]
    return [node for node in nodes if node.kind != "model"]


def _finished_inside(unfinished: list[Node]) -> list[str]:
    """Say which sub-agents had finished calls of their own, which may have had effects.

    Only the number is given, because a caller is not shown what its sub-agents' tools return.
    """
    lines = []
    for agent in unfinished[:_CALLS_SHOWN]:
        tools = [node for node in agent.walk() if node.kind == "tool" and not _was_cut_short(node)]
        if tools := [node for node in tools if not node.details.get("only_its_approval")]:
            lines.append(f"{agent.name} had already finished {len(tools):,} of its own tool calls.")
    return lines


def _calls_not_kept(work: list[Node]) -> list[str]:
    omitted = sum(node.omitted for node in work)
    return [f"It made {omitted:,} more calls after those."] if omitted else []


def _unfinished(heading: str, calls: list[Node]) -> list[str]:
    return _calls(heading, [replace(call, result="") for call in calls], _CALLS_SHOWN_AFTER_A_CRASH)


def _was_cut_short(call: Node) -> bool:
    return call.error in (INTERRUPTED, AWAITING_APPROVAL) or call.status in ("running", "cancelled")


def _calls(heading: str, calls: list[Node], most: int = _CALLS_SHOWN) -> list[str]:
    lines = [f"- {_call(call)}" for call in calls[:most]]
    if len(calls) > most:
        lines.append(f"- and {len(calls) - most} more, the last being {_call(calls[-1])}")
    return [f"{heading}:", *lines] if calls else []


def _call(call: Node) -> str:
    result = (
        f" -> {one_line(call.result, _CALL_LENGTH)}"
        if call.result and WITHHELD not in call.details
        else ""
    )
    change = f" (a person made that {call.details[CORRECTED]})" if CORRECTED in call.details else ""
    return f"{call.name} {one_line(call.input, _CALL_LENGTH)}{change}{result}"
