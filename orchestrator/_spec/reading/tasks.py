"""The tasks that the host program gives to an agent, copied and checked."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestrator._records.errors import ConfigError
from orchestrator._records.text import as_text, is_media, parts_of
from orchestrator._records.trace import PREVIEW_LENGTH
from orchestrator._spec.reading.agent_spec import AgentSpec, Target
from orchestrator._spec.reading.attachments import (
    NO_ATTACHMENTS,
    Attachments,
    attached,
    attachments_for,
)
from sandbox.embedding import Mounted, in_slices, read_files, read_mounts, run_in_thread, to_plain


@dataclass(frozen=True)
class ScriptTask:
    """A task that is code. It runs with the agent's tools and sub-agents, and needs no model."""

    code: str
    by_model: bool = False
    """Whether a model wrote it. Such code is checked for sure mistakes before any of it runs."""
    validated: bool = False
    """Whether its value must fit the agent's `returns`."""


@dataclass(frozen=True)
class ContinueTurn:
    """Stands for the task of a turn that has paused, or that a crash has cut short."""

    preview: str


@dataclass(frozen=True)
class Steering:
    """Stands for the messages from `steer` that no turn has taken."""

    preview: str


def script_for(code: str, *, validated: bool = False) -> ScriptTask:
    if not isinstance(code, str):
        raise ConfigError(f"a script must be text, not {type(code).__name__}")
    return ScriptTask(code, validated=validated)


async def host_attachments(
    spec: AgentSpec,
    inputs: Any,
    files: Any,
    mounts: dict[str, Mounted] | None = None,
    *,
    for_a_script: bool = False,
) -> Attachments:
    """Copy the host's inputs, and read its files. `mounts` are any that have been read already."""
    if inputs is None and files is None:
        return NO_ATTACHMENTS
    try:
        if not (for_a_script or spec.uses_model) and (inputs or files is not None):
            raise ValueError(
                f"{spec.name} has a `handle`, which runs no snippet that could see them"
            )
        if files is not None:
            files, mounts = await run_in_thread(partial(_read, files, mounts, spec))
        check = partial(
            attachments_for, spec, inputs, files, mounts or {}, for_a_script=for_a_script
        )
        return await in_slices(check)
    except (TypeError, ValueError) as error:
        what = "files" if inputs is None else "inputs" if files is None else "inputs or the files"
        raise ConfigError(f"the {what} cannot be used: {error}") from None


def _read(
    files: Any, mounts: dict[str, Mounted] | None, spec: AgentSpec
) -> tuple[dict[str, bytes], dict[str, Mounted]]:
    disk = spec.config.sandbox_disk
    return read_files(files, disk), mounts or read_mounts(files, disk)


def task_for(target: Target, task: Any) -> Any:
    """Copy the host's task, and check it against the target's contract if there is one."""
    try:
        if target.contract:
            named = isinstance(task, dict)
            copied = partial(_copied, dataframes=target.spec.config.dataframes)
            return target.prepare(
                {k: copied(v) for k, v in task.items()} if named else copied(task)
            )
        # A `handle` may be given any object. Only what a model has to read must be plain data.
        return _copied(task) if target.spec.uses_model else task
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the task for {target.name} cannot be used: {error}") from None


def task_preview(task: Any) -> str:
    """Show a task as the trace keeps it."""
    task = attached(task).task
    if isinstance(task, ContinueTurn | Steering):
        return task.preview
    shown = task.code if isinstance(task, ScriptTask) else task
    return "" if task is None else as_text(shown, PREVIEW_LENGTH)


def task_by_name(target: Target, task: Any) -> dict[str, Any]:
    """Give a call's arguments by name, for a person or a snippet to read."""
    task = attached(task).task
    return dict(task) if target.contract else {"task": task}


def _copied(task: Any, dataframes: bool = False) -> Any:
    """Copy a task as plain data. Media is kept as it is, as the whole task or as an item of it."""
    if parts := parts_of(task):
        return task if is_media(task) else [p if is_media(p) else to_plain(p) for p in parts]
    return to_plain(task, dataframes=dataframes)
