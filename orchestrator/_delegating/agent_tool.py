"""The host's half of `AgentTool`. The half inside the sandbox is in `prelude/`.

Nothing there is trusted: every name, id and argument is checked here.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from orchestrator._definitions.errors import Refusal
from orchestrator._definitions.outcome import Cancel, Ok, Outcome
from orchestrator._definitions.plan import Plan, Target
from orchestrator._definitions.reason import Reason
from orchestrator._definitions.text import as_json, listed
from orchestrator._delegating.caller import Caller, QueueFull, combined
from orchestrator._delegating.frame import Frame
from orchestrator._delegating.jobs import end_all
from orchestrator._delegating.ledger import least_left
from orchestrator._delegating.resident import Resident
from sandbox._host.calls import CallFailed
from sandbox._host.signature import signature_of
from sandbox._wire.values import fits_lua, plain

Pair: TypeAlias = list[Any]

FUNCTIONS = {
    "call": "outcome",
    "start_link": "outcome",
    "cast": "cast",
    "stop": None,
    "parallel": "outcome",
    "gather": "outcomes",
    "pipeline": "pipeline",
    "then": "and_then",
    "and_then": "and_then",
    "budget": None,
}
"""Each function, and the adapter in the prelude that gives it its form in a snippet."""


class DelegationError(Exception):
    """A snippet misused `AgentTool`."""


def whom_it_may_call(plan: Plan) -> str:
    names = list(plan.sites)
    if len(names) > 1:
        return f"Your sub-agents are {listed(names)}."
    return f"Your only sub-agent is {names[0]}." if names else "You have no sub-agents."


def as_pair(outcome: Outcome) -> Pair:
    if not outcome.ok:
        return ["cancel", plain(outcome.reason.as_dict(), or_repr=True)]
    try:
        return ["ok", plain(outcome.value)]
    except (TypeError, ValueError) as error:
        return ["cancel", Reason.raised("failed", "The result cannot be sent", error).as_dict()]


class AgentTool:
    def __init__(self, plan: Plan, caller: Caller, frame: Frame) -> None:
        self._plan = plan
        self._caller = caller
        self._frame = frame

    async def dispatch(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> object:
        """Answer a call to `AgentTool.function` or to `Agent.contract`."""
        namespace, _, member = name.partition(".")
        try:
            if namespace != "AgentTool":
                target = self._target(name)
                arguments = _checked(target.bind, args, kwargs)
                return as_pair(await self._caller.call(target, arguments, self._frame))
            function = getattr(self, member)
            return await function(**_checked(signature_of(function).bind, name, args, kwargs))
        except (DelegationError, QueueFull) as error:
            raise CallFailed(error) from None

    async def call(self, agent: Any, task: Any = None) -> Pair:
        if isinstance(agent, str) and agent in self._caller.residents:
            resident = self._resident(agent)
            task = _task(resident.target, task)
            return as_pair(await self._caller.ask(resident, task, self._frame))
        target = self._target(agent, or_id=True)
        return as_pair(await self._caller.call(target, _task(target, task), self._frame))

    then = and_then = call

    async def start_link(self, agent: Any, task: Any = None) -> Pair:
        target, config = self._target(agent), self._plan.config
        if not target.site.open:
            raise DelegationError(f"{target.site.name} cannot be long-lived here: use call")
        running = sum(resident.running for resident in self._caller.residents.values())
        if config.max_sub_agents and running >= config.max_sub_agents:
            raise DelegationError(
                f"you already have {running} long-lived sub-agents, which is the limit "
                "(max_sub_agents): stop one with AgentTool.stop(id) first"
            )
        first = None if task is None else _task(target, task)
        try:
            resident = await self._caller.link(target, self._frame, config.sub_agent_idle_timeout)
        except Refusal as refusal:
            return as_pair(Cancel(refusal.reason))
        if (
            task is not None
            and (cancel := self._caller.cast(resident, first, self._frame)) is not None
        ):
            await end_all([resident])
            return as_pair(cancel)
        return as_pair(Ok(resident.callee.id))

    async def cast(self, id: Any, message: Any = None) -> str | Pair:
        resident = self._resident(id)
        cancel = self._caller.cast(resident, _task(resident.target, message), self._frame)
        return "ok" if cancel is None else as_pair(cancel)

    async def stop(self, id: Any) -> str:
        self._resident(id).stop()
        return "ok"

    async def parallel(self, tasks: Any, timeout: Any = None) -> Pair:
        calls, width = self._calls(tasks), self._plan.config.max_sub_agents
        if width and len(calls) > width:
            raise DelegationError(
                f"parallel takes at most {width} tasks (max_sub_agents), not {len(calls)}: "
                "AgentTool.gather takes any number"
            )
        if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < 1e9):
            raise DelegationError(f"the timeout must be a number of seconds, not {_shown(timeout)}")
        return as_pair(combined(await self._caller.call_all(calls, self._frame, width, timeout)))

    async def gather(self, tasks: Any) -> list[Pair]:
        calls, width = self._calls(tasks), self._plan.config.max_sub_agents
        pairs = list(map(as_pair, await self._caller.call_all(calls, self._frame, width)))
        if self._plan.config.language != "lua":
            return pairs
        # Lua would otherwise reject the whole list for one of its values.
        unfit = Reason("failed", "The result holds a number or text that does not fit in Lua.")
        return [pair if fits_lua(pair) else as_pair(Cancel(unfit)) for pair in pairs]

    async def pipeline(self, agents: Any) -> None:
        """Only the check. The steps hold the snippet's functions, so the prelude runs them."""
        for agent in agents if isinstance(agents, list) else [agents]:
            if not (isinstance(agent, str) and agent in self._caller.residents):
                self._target(agent)

    async def budget(self, agent: Any = None) -> dict[str, float | None]:
        accounts = self._caller.accounts
        own = accounts.overall if agent is None else accounts.of(self._target(agent))
        every = [*self._frame.ledgers, *own]
        await self._frame.refresh(every)
        return {
            "calls": least_left(own, "max_calls"),
            "tokens": least_left(every, "max_tokens"),
            "cost": least_left(every, "max_cost"),
            "duration": least_left(every, "max_duration"),
        }

    def _target(self, name: Any, *, or_id: bool = False) -> Target:
        agent, dot, member = name.partition(".") if isinstance(name, str) else ("", "", "")
        site = self._plan.sites.get(agent)
        if site is None:
            what = "not one of your sub-agents"
            if or_id and isinstance(name, str):
                what += ", nor the id of one that is running"
            subject = "The agent is nil, which" if name is None else _shown(name)
            raise DelegationError(f"{subject} is {what}. {whom_it_may_call(self._plan)}")
        if member in site.contracts or (site.open and not dot):
            return Target(site, site.contracts.get(member))
        offers = listed([f"{agent}.{contract}" for contract in site.contracts]) or "no contracts"
        problem = f"has no contract {_shown(member)}" if dot else "takes no free-text task here"
        raise DelegationError(f"{agent} {problem}. It offers {offers}.")

    def _resident(self, id: Any) -> Resident:
        resident = self._caller.residents.get(id) if isinstance(id, str) else None
        if resident is None or resident.retired:
            raise DelegationError(
                f"{_shown(id)} is not the id of a running sub-agent of yours. An id is the `value` "
                "of what AgentTool.start_link gives, and lasts until that agent stops."
            )
        return resident

    def _calls(self, tasks: Any) -> list[tuple[Target, Any]]:
        if not isinstance(tasks, list):
            raise DelegationError(f"tasks must be a list of (agent, task), not {_shown(tasks)}")
        calls = []
        for pair in tasks:
            if isinstance(pair, dict) and pair.keys() == {2}:  # Lua's {nil, task}
                self._target(None)
            if not (isinstance(pair, list) and len(pair) in (1, 2)):
                raise DelegationError(f"each task must be a pair (agent, task), not {_shown(pair)}")
            target = self._target(pair[0])
            calls.append((target, _task(target, pair[1] if len(pair) == 2 else None)))
        return calls


def _task(target: Target, task: Any) -> Any:
    if task is None and target.site.plan.uses_model and not target.contract:
        raise DelegationError(f"{target.name} needs a task: text, or plain data")
    return _checked(target.prepare, task)


def _checked(bind: Callable[..., Any], *args: Any) -> Any:
    try:
        return bind(*args)
    except TypeError as error:
        raise CallFailed(error) from None


def _shown(value: object) -> str:
    return as_json(value, 100)
