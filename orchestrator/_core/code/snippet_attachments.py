"""The inputs and files that a snippet hands to a sub-agent, and the files that it gets back."""

from typing import Any

from orchestrator._records.bounds import MAX_BYTES_SENT_BACK, MAX_FILES_HANDED_OVER
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.attachments import NO_ATTACHMENTS, Attachments, attachments_for
from sandbox.embedding import CallFailed, read_files, sendable


def handed_over(target: Target, inputs: Any, files: Any) -> Attachments:
    """Check what a snippet gave as `inputs` and `files`, or raise `CallFailed`."""
    if isinstance(inputs, dict | list) and not inputs:  # Lua's {} arrives as a list
        inputs = None
    if inputs is None and files is None:
        return NO_ATTACHMENTS
    try:
        if not target.spec.uses_model:
            raise ValueError("it runs no code, so pass the data in its task")
        return attachments_for(target.spec, inputs, None if files is None else _contents(files))
    except (TypeError, ValueError) as error:
        problem = f"{target.name} cannot be given these inputs or files: {error}"
        raise CallFailed(type(error)(problem)) from None


def sent_back(files: dict[str, bytes]) -> dict[str, bytes | bool]:
    """Fit a sub-agent's files in one value. The largest become `False`, if they do not fit."""
    fitting: dict[str, bytes | bool] = dict.fromkeys(files, False)
    room = MAX_BYTES_SENT_BACK
    for name in sorted(files, key=lambda name: len(files[name])):
        if (room := room - len(files[name])) >= 0:
            fitting[name] = files[name]
    return fitting


def _contents(files: Any) -> dict[str, bytes]:
    """Check a map of names to contents. The prelude has made one from any list of names."""
    files = {} if isinstance(files, list) and not files else files
    if not isinstance(files, dict) or len(files) > MAX_FILES_HANDED_OVER:
        raise TypeError(
            f"files must name up to {MAX_FILES_HANDED_OVER:,} files, or map names to contents"
        )
    contents = {}
    for name, data in files.items():
        # Only bytes go on to `read_files`, so that it never opens a path that a snippet chose.
        if not isinstance(data, str | bytes):
            raise TypeError("each file's contents must be text or bytes")
        contents[name] = data if isinstance(data, bytes) else sendable(data).encode()
    return read_files(contents, None)
