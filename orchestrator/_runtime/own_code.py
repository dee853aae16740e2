"""Calls to the methods that a user wrote on an agent: `handle`, `guard` and contracts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from orchestrator._definitions.context import Context
from orchestrator._definitions.contracts import Contract
from orchestrator._definitions.errors import Refusal
from orchestrator._definitions.reason import Reason
from orchestrator._delegating.frame import Frame
from sandbox._host.concurrency import invoke
from sandbox._host.signature import signature_of


@dataclass(frozen=True)
class OwnCode:
    """Whatever one of these raises ends the turn as `failed`."""

    agent: Any
    context: Mapping[str, Any]

    async def word(self, contract: Contract, arguments: dict[str, Any], frame: Frame) -> Any:
        """Turn a contract's arguments into a task."""
        with self._running(contract.name, frame) as context:
            args, kwargs = contract.inputs.signature.complete(arguments, context)
            return await invoke(contract.method, [self.agent, *args], kwargs)

    async def handle(self, task: Any, frame: Frame) -> Any:
        return await self._call("handle", task, frame)

    async def guard(self, code: str, frame: Frame) -> str | None:
        """The reason to deny some code, if there is one."""
        if getattr(self.agent, "guard", None) is None:
            return None
        verdict = await self._call("guard", code, frame)
        return None if verdict is None or verdict is True else str(verdict or "it was denied")

    async def _call(self, name: str, argument: Any, frame: Frame) -> Any:
        with self._running(name, frame) as context:
            method = getattr(self.agent, name)
            signature = signature_of(method, Context)
            arguments = signature.bind(type(self.agent).__name__, [argument], {})
            return await invoke(method, *signature.complete(arguments, context))

    @contextmanager
    def _running(self, method: str, frame: Frame) -> Iterator[Context]:
        try:
            with frame.context(self.context) as context:
                yield context
        except (Exception, SystemExit) as error:
            what = f"{type(self.agent).__name__}.{method} failed"
            raise Refusal(Reason.raised("failed", what, error)) from error
