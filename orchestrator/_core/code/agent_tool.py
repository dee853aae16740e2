"""The host's half of `AgentTool`. The half inside the sandbox is in `prelude/`.

A snippet can bypass that half, so every name, id and argument is checked here.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from orchestrator._core.code.snippet_attachments import Handover, sent_back
from orchestrator._core.delegation.delegator import Delegator
from orchestrator._core.delegation.mailbox import Mailbox
from orchestrator._core.tree.cancellation import abort_all
from orchestrator._core.tree.scope import Scope
from orchestrator._limits.ledger import least_left
from orchestrator._limits.tree_limits import reason_for
from orchestrator._records.errors import CancelCall, QueueFull
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.reason import Reason
from orchestrator._records.text import as_json, listed
from orchestrator._spec.reading.agent_spec import AgentSpec, Target
from orchestrator._spec.reading.attachments import attached, with_attachments
from sandbox.embedding import (
    CallFailed,
    HostFunction,
    MemoryRefused,
    Session,
    in_slices,
    pause,
    size_of,
    to_plain,
)

Pair: TypeAlias = list[Any]

FUNCTIONS = {
    "call": "call",
    "start_link": "call",
    "cast": "cast",
    "stop": None,
    "parallel": "parallel",
    "gather": "gather",
    "pipeline": "pipeline",
    "then": "and_then",
    "and_then": "and_then",
    "budget": None,
}
"""Each function, and the adapter in the prelude that gives it its form in a snippet."""
_UNFIT_FOR_LUA = Reason("failed", "The result holds a number that does not fit in Lua.")


class DelegationError(Exception):
    """A snippet misused `AgentTool`."""


def whom_it_may_call(spec: AgentSpec) -> str:
    names = list(spec.sub_agents)
    if len(names) > 1:
        return f"Your sub-agents are {listed(names)}."
    return f"Your only sub-agent is {names[0]}." if names else "You have no sub-agents."


def as_pair(outcome: Ok | Cancel, dataframes: bool = False) -> Pair:
    """Turn an outcome into the plain pair that a snippet gets. Any files are a third item.

    The names of any files that were removed are a fourth.
    """
    pair = _status_and_value(outcome, dataframes)
    if outcome.files or outcome.removed:
        pair.append(sent_back(outcome.files))
    return [*pair, outcome.removed] if outcome.removed else pair


def _status_and_value(outcome: Ok | Cancel, dataframes: bool) -> Pair:
    if not outcome.ok:
        return ["cancel", to_plain(outcome.reason.as_dict(), or_repr=True)]
    try:
        return ["ok", to_plain(outcome.value, dataframes=dataframes)]
    except (TypeError, ValueError) as error:
        return ["cancel", Reason.raised("failed", "The result cannot be sent", error).as_dict()]


class AgentTool:
    """Answers one call. Each public method but `dispatch` is a snippet's function of that name."""

    def __init__(
        self, spec: AgentSpec, session: Session, delegator: Delegator, scope: Scope, call_id: str
    ) -> None:
        self._handover = Handover(session)
        self._spec = spec
        self._delegator = delegator
        self._scope = scope
        self._dataframes = spec.config.dataframes and spec.config.language == "python"
        self._call_id = call_id
        self._refusal: Pair | None = None
        """Stands for every result that there was no memory for, of which there can be many."""

    async def dispatch(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> object:
        """Answer a call to `AgentTool.function` or to `Agent.contract`."""
        namespace, _, member = name.partition(".")
        try:
            if namespace != "AgentTool":
                target = self._target(name)
                arguments = await in_slices(_checked, target.bind, args, kwargs)
                outcome = await self._delegator.call(
                    target, arguments, self._scope, None, self._call_id
                )
                return await in_slices(as_pair, outcome, self._dataframes)
            function = HostFunction(name, getattr(self, member))
            return await function.function(**_checked(function.bind, args, kwargs))
        except (DelegationError, QueueFull) as error:
            raise CallFailed(error) from None

    async def call(
        self, agent: Any, task: Any = None, inputs: Any = None, files: Any = None
    ) -> Pair:
        if isinstance(agent, str) and agent in self._delegator.mailboxes:
            mailbox = self._mailbox(agent)
            task = await in_slices(self._task, mailbox.target, task, inputs, files)
            outcome = await self._delegator.ask(mailbox, task, self._scope, self._call_id)
        else:
            target = self._target(agent, or_id=True)
            task = await in_slices(self._task, target, task, inputs, files)
            outcome = await self._delegator.call(target, task, self._scope, None, self._call_id)
        return await in_slices(as_pair, outcome, self._dataframes)

    then = and_then = call

    async def start_link(
        self, agent: Any, task: Any = None, inputs: Any = None, files: Any = None
    ) -> Pair:
        target, config = self._target(agent), self._spec.config
        if not target.callee.takes_free_text:
            raise DelegationError(f"{target.callee.name} cannot be long-lived here: use call")
        task = await in_slices(self._readable, target, task)
        size = await in_slices(size_of, task)
        attachments = await in_slices(self._handover.attachments, target, inputs, files)
        try:
            async with self._delegator.starting:
                self._check_room_for_another()
                mailbox = await self._delegator.start(
                    target, self._scope, config.sub_agent_idle_timeout, attachments=attachments
                )
        except CancelCall as cancel:
            return as_pair(Cancel(cancel.reason))
        # It takes free text, and so there is no contract to check the task against.
        refused = None if task is None else self._delegator.cast(mailbox, task, self._scope, size)
        if refused is not None:
            await abort_all([mailbox])
            return as_pair(refused)
        return as_pair(Ok(mailbox.agent.id))

    async def cast(
        self, id: Any, message: Any = None, inputs: Any = None, files: Any = None
    ) -> str | Pair:
        mailbox = self._mailbox(id)
        task = await in_slices(self._task, mailbox.target, message, inputs, files)
        held = message if mailbox.target.contract else attached(task).task
        size = await in_slices(size_of, held) + attached(task).attachments.size
        cancel = self._delegator.cast(mailbox, task, self._scope, size)
        return "ok" if cancel is None else as_pair(cancel)

    async def stop(self, id: Any) -> str:
        self._mailbox(id).stop()
        return "ok"

    async def parallel(self, tasks: Any, timeout: Any = None) -> Pair:
        calls, at_once = await in_slices(self._calls, tasks), self._spec.config.max_sub_agents
        if at_once and len(calls) > at_once:
            raise DelegationError(
                f"parallel takes at most {at_once} tasks (max_sub_agents), not {len(calls)}: "
                "AgentTool.gather takes any number"
            )
        if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < 1e9):
            raise DelegationError(f"the timeout must be a number of seconds, not {_shown(timeout)}")
        pairs = await self._call_all(calls, timeout)
        cancels = (pair for pair in pairs if pair[0] == "cancel")
        combined = next(cancels, ["ok", [pair[1] for pair in pairs]])[:2]
        if all(len(pair) == 2 for pair in pairs):
            return combined
        combined.append([pair[2] if len(pair) > 2 else {} for pair in pairs])
        removed: list[Any] = [pair[3] if len(pair) > 3 else [] for pair in pairs]
        return [*combined, removed] if any(removed) else combined

    async def gather(self, tasks: Any) -> list[Pair]:
        return await self._call_all(await in_slices(self._calls, tasks))

    async def pipeline(self, agents: Any) -> None:
        """Check a pipeline's agents. The prelude runs its steps, which may hold Lua or Python."""
        await in_slices(self._check_agents, agents if isinstance(agents, list) else [agents])

    async def budget(self, agent: Any = None) -> dict[str, float | None]:
        budgets = self._delegator.budgets
        own = budgets.overall if agent is None else budgets.ledgers_for(self._target(agent))
        every = [*self._scope.ledgers, *own]
        await self._scope.run.checkpointer.refresh(every)
        return {
            "calls": least_left(own, "max_calls"),
            "tokens": least_left(every, "max_tokens"),
            "cost": least_left(every, "max_cost"),
            "duration": least_left(every, "max_duration"),
        }

    async def _call_all(
        self, calls: list[tuple[Target, Any]], timeout: float | None = None
    ) -> list[Pair]:
        delegator, at_once = self._delegator, self._spec.config.max_sub_agents
        pairs = await delegator.call_all(
            calls, self._scope, at_once, self._kept, timeout, self._call_id
        )
        delegator.records.memory_for(self._call_id).give_back()  # the reply is counted from here on
        return pairs

    def _check_room_for_another(self) -> None:
        running = sum(mailbox.running for mailbox in self._delegator.mailboxes.values())
        if (limit := self._spec.config.max_sub_agents) and running >= limit:
            raise DelegationError(
                f"you already have {running} long-lived sub-agents, which is the limit "
                "(max_sub_agents): stop one with AgentTool.stop(id) first"
            )

    def _kept(self, outcome: Ok | Cancel) -> Pair:
        """Make the pair for one of several outcomes, and count it until the snippet has all."""
        pair = as_pair(outcome, self._dataframes)
        if self._spec.config.language == "lua" and not _fits_lua(pair):
            # Lua would otherwise reject the whole list for this one value.
            pair = as_pair(Cancel(_UNFIT_FOR_LUA))
        try:
            self._delegator.records.memory_for(self._call_id).take(size_of(pair))
        except MemoryRefused as error:
            self._refusal = self._refusal or as_pair(Cancel(reason_for(error)))
            return self._refusal
        return pair

    def _target(self, name: Any, *, or_id: bool = False) -> Target:
        return target_named(self._spec, name, or_id=or_id)

    def _check_agents(self, agents: list[Any]) -> None:
        for agent in agents:
            pause()
            if not (isinstance(agent, str) and agent in self._delegator.mailboxes):
                self._target(agent)

    def _mailbox(self, id: Any) -> Mailbox:
        mailbox = self._delegator.mailboxes.get(id) if isinstance(id, str) else None
        if mailbox is None or mailbox.stopped:
            raise DelegationError(
                f"{_shown(id)} is not the id of a running sub-agent of yours. An id is the `value` "
                "of what AgentTool.start_link gives, and lasts until that agent stops."
            )
        return mailbox

    def _calls(self, tasks: Any) -> list[tuple[Target, Any]]:
        if not isinstance(tasks, list):
            raise DelegationError(f"tasks must be a list of (agent, task), not {_shown(tasks)}")
        calls = []
        for pair in tasks:
            pause()
            if isinstance(pair, dict) and 0 < len(pair) < 4 and pair.keys() <= {1, 2, 3, 4}:
                pair = [pair.get(position) for position in (1, 2, 3, 4)]  # a Lua list with a nil
            if not (isinstance(pair, list) and 0 < len(pair) <= 4):
                raise DelegationError(
                    f"each task must be a pair (agent, task), not {_shown(pair)}. Inputs and files "
                    "can follow as a third and a fourth item."
                )
            target = self._target(pair[0])
            calls.append((target, self._task(target, *pair[1:])))
        return calls

    def _task(self, target: Target, task: Any = None, inputs: Any = None, files: Any = None) -> Any:
        if task is None and target.spec.uses_model and not target.contract:
            raise DelegationError(f"{target.name} needs a task: text, or plain data")
        prepared = _checked(target.prepare, self._readable(target, task))
        return with_attachments(prepared, self._handover.attachments(target, inputs, files))

    def _readable(self, target: Target, task: Any) -> Any:
        """Turn the DataFrames in a model's task into records, since it can only read its task."""
        if target.contract or not (self._dataframes and target.spec.uses_model):
            return task
        try:
            return to_plain(task)
        except (TypeError, ValueError) as error:
            raise DelegationError(f"{error}. Pass a DataFrame in the inputs.") from None


def target_named(spec: AgentSpec, name: Any, *, or_id: bool = False) -> Target:
    agent, dot, member = name.partition(".") if isinstance(name, str) else ("", "", "")
    sub_agent = spec.sub_agents.get(agent)
    if sub_agent is None:
        what = "not one of your sub-agents"
        if or_id and isinstance(name, str):
            what += ", nor the id of one that is running"
        subject = "The agent is nil, which" if name is None else _shown(name)
        raise DelegationError(f"{subject} is {what}. {whom_it_may_call(spec)}")
    if member in sub_agent.contracts or (sub_agent.takes_free_text and not dot):
        return Target(sub_agent, sub_agent.contracts.get(member))
    offers = listed([f"{agent}.{contract}" for contract in sub_agent.contracts]) or "no contracts"
    problem = f"has no contract {_shown(member)}" if dot else "takes no free-text task here"
    raise DelegationError(f"{agent} {problem}. It offers {offers}.")


def _checked(bind: Callable[..., Any], *args: Any) -> Any:
    try:
        return bind(*args)
    except TypeError as error:
        raise CallFailed(error) from None


def _fits_lua(data: Any) -> bool:
    """Say whether plain data is free of integers beyond 64 bits."""
    pause()
    if isinstance(data, dict):
        return _fits_lua([*data, *data.values()])
    if isinstance(data, list):
        return all(map(_fits_lua, data))
    return not isinstance(data, int) or -(2**63) <= data < 2**63


def _shown(value: object) -> str:
    return as_json(value, 100)
