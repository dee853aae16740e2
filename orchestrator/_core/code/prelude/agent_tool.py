"""AgentTool's half inside a Python sandbox. Each adapter wraps one of the host's functions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

Function = Callable[..., Any]


class OutcomeError(Exception):
    """A cancel was unwrapped."""


class Outcome(tuple[Any, ...]):
    """The pair `("ok", value)` or `("cancel", reason)`. Any changed or removed files follow."""

    __slots__ = ()

    @property
    def ok(self) -> bool:
        return bool(self[0] == "ok")

    @property
    def value(self) -> Any:
        return self[1] if self.ok else None

    @property
    def reason(self) -> Any:
        return None if self.ok else self[1]

    @property
    def files(self) -> Any:
        return self[2] if len(self) > 2 else {}

    @property
    def removed(self) -> Any:
        return self[3] if len(self) > 3 else []

    def unwrap(self) -> Any:
        if not self.ok:
            raise OutcomeError(f"{self.reason['error']}: {self.reason['message']}")
        return self.value

    def __bool__(self) -> bool:
        return self.ok


def _task_for(task: Any, previous: Any) -> Any:
    return task(previous) if callable(task) else task


def outcome(call: Function, host: Function) -> Function:
    return lambda *args, **kwargs: Outcome(call(*args, **kwargs))


def _contents(files: Any) -> Any:
    """Read the files that a list names. The host takes a map of names to contents, or to `True`."""
    files = [files] if isinstance(files, str | Path) else files
    if not isinstance(files, list | tuple):
        return files
    return {path.as_posix(): path.is_dir() or path.read_bytes() for path in map(Path, files)}


def _with_contents(items: Any) -> Any:
    """The fourth of a call's arguments, or of a task's items, is its files."""
    has_files = isinstance(items, list | tuple) and len(items) == 4
    return [*items[:3], _contents(items[3])] if has_files else items


def _sending_files(call: Function) -> Function:
    def send(*args: Any, **kwargs: Any) -> Any:
        if "files" in kwargs:
            kwargs["files"] = _contents(kwargs["files"])
        return call(*_with_contents(args), **kwargs)

    return send


def _sending_tasks(call: Function) -> Function:
    def send(tasks: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_list = isinstance(tasks, list | tuple)
        return call([*map(_with_contents, tasks)] if is_list else tasks, *args, **kwargs)

    return send


def call(call: Function, host: Function) -> Function:
    return outcome(_sending_files(call), host)


def cast(call: Function, host: Function) -> Function:
    def cast(*args: Any, **kwargs: Any) -> Any:
        reply = _sending_files(call)(*args, **kwargs)
        return reply if reply == "ok" else Outcome(reply)

    return cast


def parallel(call: Function, host: Function) -> Function:
    return outcome(_sending_tasks(call), host)


def gather(call: Function, host: Function) -> Function:
    return lambda *args, **kwargs: [*map(Outcome, _sending_tasks(call)(*args, **kwargs))]


def pipeline(check: Function, host: Function) -> Function:
    def pipeline(steps: Any) -> Outcome:
        steps = list(steps)
        if not all(isinstance(step, list | tuple) and len(step) == 2 for step in steps):
            raise TypeError("pipeline takes a list of (Agent, task) steps")
        check([agent for agent, _ in steps])
        result = Outcome(("ok", None))
        for agent, task in steps:
            result = Outcome(host("AgentTool.call", agent, _task_for(task, result.value)))
            if not result.ok:
                break
        return result

    pipeline.__qualname__ = "AgentTool.pipeline"
    return pipeline


def and_then(call: Function, host: Function) -> Function:
    def then(outcome: Any, agent: Any, task: Any) -> Outcome:
        is_pair = isinstance(outcome, list | tuple) and len(outcome) in (2, 3, 4)
        if not is_pair or outcome[0] not in ("ok", "cancel"):
            raise TypeError("then takes an outcome first, then the agent and its task")
        previous = Outcome(outcome)
        return Outcome(call(agent, _task_for(task, previous.value))) if previous.ok else previous

    then.__qualname__ = "AgentTool.then"
    return then


KINDS = [Outcome]
ADAPTERS = {
    adapter.__name__: adapter
    for adapter in (outcome, call, cast, parallel, gather, pipeline, and_then)
}
