"""The inputs and files that a snippet hands to a sub-agent, and the files that it gets back."""

import posixpath
from typing import Any

from orchestrator._records.bounds import MAX_BYTES_SENT_BACK, MAX_FILES_HANDED_OVER
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.attachments import NO_ATTACHMENTS, Attachments, attachments_for
from sandbox.embedding import CallFailed, Mounted, Session, read_files, sendable


class Handover:
    """Checks what one call of a snippet gives as `inputs` and `files`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._copies: dict[str, tuple[Mounted, dict[str, bytes]]] = {}
        """The mounts as they are now, read once for all the tasks of the call."""

    def attachments(self, target: Target, inputs: Any, files: Any) -> Attachments:
        """Call this through `in_slices`. It may raise `CallFailed`."""
        if isinstance(inputs, dict | list) and not inputs:  # Lua's {} arrives as a list
            inputs = None
        if inputs is None and files is None:
            return NO_ATTACHMENTS
        try:
            if not target.spec.uses_model:
                raise ValueError("it runs no code, so pass the data in its task")
            contents, mounts = (None, {}) if files is None else self._contents(files)
            attachments = attachments_for(target.spec, inputs, contents, mounts)
            if target.callee.placement:
                attachments.check_portable()
        except (TypeError, ValueError) as error:
            problem = f"{target.name} cannot be given these inputs or files: {error}"
            raise CallFailed(type(error)(problem)) from None
        return attachments

    def _contents(self, files: Any) -> tuple[dict[str, bytes], dict[str, Mounted]]:
        """The prelude has turned a list of names into a map, in which a folder has `True`."""
        files = {} if isinstance(files, list) and not files else files
        if not isinstance(files, dict) or len(files) > MAX_FILES_HANDED_OVER:
            raise TypeError(
                f"files must name up to {MAX_FILES_HANDED_OVER:,} files, or map names to contents"
            )
        contents, mounts = dict[str, bytes](), dict[str, Mounted]()
        for name, data in files.items():
            # Only bytes go on to `read_files`, so that it never opens a path that a snippet chose.
            if data is True and isinstance(name, str):
                name = posixpath.normpath(name)
                mounts[name], changed = self._copy_of(name)
                contents |= changed
            elif isinstance(data, str | bytes):
                contents[name] = data if isinstance(data, bytes) else sendable(data).encode()
            else:
                raise TypeError("each file's contents must be text or bytes")
        return read_files(contents, None), mounts

    def _copy_of(self, name: str) -> tuple[Mounted, dict[str, bytes]]:
        if name not in self._session.mounts:
            raise ValueError(f"{name[:100]!r} is a folder, and not a whole mount: name its files")
        if name not in self._copies:
            self._copies[name] = self._session.copy_of_mount(name)
        return self._copies[name]


def sent_back(files: dict[str, bytes]) -> dict[str, bytes | bool]:
    """Fit a sub-agent's files in one value. The largest become `False`, if they do not fit."""
    fitting: dict[str, bytes | bool] = dict.fromkeys(files, False)
    room = MAX_BYTES_SENT_BACK
    for name in sorted(files, key=lambda name: len(files[name])):
        if (room := room - len(files[name])) >= 0:
            fitting[name] = files[name]
    return fitting
