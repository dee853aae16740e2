"""AgentTool's half inside a Python sandbox. Each adapter wraps one of the host's functions."""

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class OutcomeError(Exception):
    """A cancel was unwrapped."""


class Outcome(tuple[str, Any]):
    """The pair `("ok", value)` or `("cancel", reason)`."""

    __slots__ = ()

    @property
    def ok(self) -> bool:
        return self[0] == "ok"

    @property
    def value(self) -> Any:
        return self[1] if self.ok else None

    @property
    def reason(self) -> Any:
        return None if self.ok else self[1]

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


def outcomes(call: Function, host: Function) -> Function:
    return lambda *args, **kwargs: [Outcome(pair) for pair in call(*args, **kwargs)]


def cast(call: Function, host: Function) -> Function:
    def cast(*args: Any, **kwargs: Any) -> Any:
        reply = call(*args, **kwargs)
        return reply if reply == "ok" else Outcome(reply)

    return cast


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
        is_pair = isinstance(outcome, list | tuple) and len(outcome) == 2
        if not is_pair or outcome[0] not in ("ok", "cancel"):
            raise TypeError("then takes an outcome first, then the agent and its task")
        previous = Outcome(outcome)
        return Outcome(call(agent, _task_for(task, previous.value))) if previous.ok else previous

    then.__qualname__ = "AgentTool.then"
    return then


KINDS = [Outcome]
ADAPTERS = {adapter.__name__: adapter for adapter in (outcome, outcomes, cast, pipeline, and_then)}
