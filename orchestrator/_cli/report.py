"""A command's output: the result, the exit status and the trace file."""

import os
import sys
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from orchestrator._display.text import write
from orchestrator._records.errors import ConfigError
from orchestrator._records.outcome import Outcome
from orchestrator._records.text import as_exact_json, as_text
from orchestrator._records.trace import Node
from sandbox.embedding import to_plain

OK, CANCELLED, MISUSE, PAUSED = 0, 1, 2, 3


def print_outcome(
    outcome: Outcome, *, json: bool = False, with_output: bool = False, patch: str | None = None
) -> int:
    result = {"value": outcome.value} if outcome.ok else {"reason": outcome.reason.as_dict()}
    levels = 5 if outcome.pending else 2  # how deep the snippet's own values lie
    try:
        result = to_plain(result, outer_levels=levels)
    except TypeError:  # this is not the first choice, because a DataFrame's repr leaves rows out
        result = to_plain(result, or_repr=True, outer_levels=levels)
    if json:
        extras = {"output": outcome.output, "usage": to_plain(outcome.usage)}
        extras |= {} if patch is None else {"diff": patch}
        write(as_exact_json({"ok": outcome.ok, **result, **extras}), sys.stdout)
    else:
        # A model's words beside a patch could pass for a part of it.
        stream = sys.stdout if patch is None else sys.stderr
        write(outcome.output if with_output else "", stream)
        if outcome.ok and outcome.value is not None:
            value = result["value"]
            write(as_text(value) if isinstance(value, str) else as_exact_json(value), stream)
        elif not (outcome.ok or outcome.pending):  # a pause is explained where it is asked about
            write(str(outcome.reason), sys.stderr)
        if patch and sys.stdout.isatty():
            write(patch, sys.stdout)
        elif patch:
            sys.stdout.buffer.write(patch.encode())
    return OK if outcome.ok else PAUSED if outcome.pending else CANCELLED


def check_trace_path(path: Path) -> None:
    """Reject a bad path for the trace before the run, which may take long and cost money."""
    if path.suffix.lower() not in (".html", ".json"):
        raise ConfigError(f"the trace's name must end in .html or .json, and {path} does not")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"cannot write the trace to {path}")


def save_trace(root: Node, path: Path) -> None:
    try:
        write_trace(root, path, html=path.suffix.lower() == ".html")
    except ConfigError as error:  # the result must still be printed
        write(str(error), sys.stderr)


def write_trace(root: Node, path: Path, *, html: bool) -> None:
    from orchestrator._display.html import page  # Pygments is slow to load

    content = page(root) if html else as_exact_json(as_data(root))
    try:
        path.write_text(content, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ConfigError(f"cannot write the trace to {path}: {error.strerror}") from None


def as_data(node: Node) -> dict[str, Any]:
    data = {
        field.name: getattr(node, field.name) for field in fields(node) if field.name != "parent"
    }
    data["images"] = [asdict(image) for image in node.images]
    return data | {"usage": to_plain(node.usage), "children": list(map(as_data, node.children))}
