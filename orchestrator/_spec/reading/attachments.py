"""The inputs and files that go to an agent's sandbox along with a task."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator._records.bounds import MAX_INPUTS
from orchestrator._records.descriptions import describe_files, describe_inputs
from orchestrator._spec.reading.agent_spec import AgentSpec
from sandbox.embedding import Mounted, check_name, pack_inputs


@dataclass(frozen=True)
class Attachments:
    """The names of these fields are part of the stored format."""

    inputs: dict[str, bytes] = field(default_factory=dict)
    """The packed values, by the names of their variables."""
    files: dict[str, bytes] | None = None
    """This is `None` unless the sandbox is to have a working folder."""
    description: str = ""
    """What the model is told about them, in place of the data."""
    mounts: dict[str, Mounted] = field(default_factory=dict)
    """These are never stored. `files` has the files that have been changed in them."""
    exposed_by: tuple[str, ...] = ()
    """The untrusted sources that had reached the sender, for these and for their task."""

    def __bool__(self) -> bool:
        return self.has_data or bool(self.exposed_by)

    @property
    def has_data(self) -> bool:
        return bool(self.inputs) or self.files is not None

    def __or__(self, later: "Attachments") -> "Attachments":
        files = self.files if later.files is None else (self.files or {}) | later.files
        description = "\n".join(filter(None, (self.description, later.description)))
        inputs, mounts = self.inputs | later.inputs, self.mounts | later.mounts
        exposed_by = tuple(dict.fromkeys(self.exposed_by + later.exposed_by))
        return Attachments(inputs, files, description, mounts, exposed_by)

    def check_portable(self) -> None:
        for name in self.mounts:
            raise ValueError(
                f"the mount {name!r} is a folder of this machine, and cannot cross a queue. Give "
                "copies of the files, or run the agent in this process"
            )

    @property
    def size(self) -> int:
        return sum(map(len, (*self.inputs.values(), *(self.files or {}).values())))


NO_ATTACHMENTS = Attachments()


@dataclass(frozen=True)
class AttachedTask:
    task: Any
    attachments: Attachments
    lasting: Attachments = NO_ATTACHMENTS
    """What a long-lived agent was started with. Only a worker gets that along with a task."""


def with_attachments(task: Any, attachments: Attachments) -> Any:
    return AttachedTask(task, attachments) if attachments else task


def with_exposure(task: Any, sources: tuple[str, ...]) -> Any:
    if not sources:
        return task
    given = attached(task)
    return replace(given, attachments=given.attachments | Attachments(exposed_by=sources))


def attached(task: Any) -> AttachedTask:
    """Take a task apart, whether or not it has attachments."""
    return task if isinstance(task, AttachedTask) else AttachedTask(task, NO_ATTACHMENTS)


def attachments_for(
    spec: AgentSpec,
    inputs: Any,
    files: dict[str, bytes] | None,
    mounts: dict[str, Mounted],
    *,
    for_a_script: bool = False,
) -> Attachments:
    """Check and pack the inputs and files for an agent, or raise `TypeError` or `ValueError`."""
    if not isinstance(inputs, Mapping | None):
        raise TypeError(f"inputs must map names to values, and not be a {type(inputs).__name__}")
    if not inputs and files is None:
        return NO_ATTACHMENTS
    inputs, config = dict(inputs or {}), spec.config
    if not config.language:
        raise ValueError(f"{spec.name} runs no code, and so has no sandbox to put them in")
    if not for_a_script:
        _check_names(spec, inputs)
    dataframes = config.dataframes and config.language == "python"
    packed = pack_inputs(inputs, dataframes=dataframes)
    _check_size("inputs", packed, "sandbox_memory", config.sandbox_memory)
    _check_size("files", files or {}, "sandbox_disk", config.sandbox_disk)
    lines = [] if for_a_script else describe_inputs(inputs, config.language, dataframes=dataframes)
    lines += describe_files(files, mounts, config.language)
    return Attachments(packed, files, "\n".join(lines), mounts)


def _check_names(spec: AgentSpec, inputs: Mapping[str, Any]) -> None:
    assert spec.config.language
    if len(inputs) > MAX_INPUTS:
        raise ValueError(f"a task may have {MAX_INPUTS} inputs: put several in a list or a map")
    taken = {"finish", "AgentTool", *spec.sub_agents, *(tool.name for tool in spec.tools)}
    for name in inputs:
        check_name(name[:200] if isinstance(name, str) else name, spec.config.language)
        if name in taken:
            raise ValueError(f"the input '{name}' would hide {spec.name}'s own {name}: rename it")


def _check_size(what: str, data: Mapping[str, bytes], setting: str, limit: int | None) -> None:
    if limit is not None and (size := sum(map(len, data.values()))) > limit:
        raise ValueError(f"the {what} take {size:,} bytes, and {setting} is only {limit:,}")
