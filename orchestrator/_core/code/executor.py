"""Runs an agent's snippets in its sandbox."""

import math
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import anyio

from orchestrator._core.code.idle_guests import IdleGuests, KeptSandboxes
from orchestrator._core.code.replacements import Replacements
from orchestrator._core.code.sandbox_names import SandboxNames
from orchestrator._core.code.sandbox_variables import evaluate, moved_session, with_exact_value
from orchestrator._core.code.snippet_calls import SnippetCalls
from orchestrator._core.delegation.delegator import Delegator
from orchestrator._core.tree.cancellation import abort_all
from orchestrator._core.tree.checkpoints import Action, Checkpoint
from orchestrator._core.tree.scope import Scope
from orchestrator._model.replies.fences import has_escaped_line_breaks
from orchestrator._records.errors import CancelCall, ConfigError, Paused
from orchestrator._records.events import OutputDelta
from orchestrator._records.reason import Reason
from orchestrator._records.snippet import ExecutedSnippet, with_media
from orchestrator._records.text import as_text
from orchestrator._records.trace import PREVIEW_LENGTH
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.declarations.tools import ToolHook
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.reading.attachments import Attachments
from orchestrator._spec.reading.tasks import ScriptTask
from sandbox import Changes, Limits, Media, Result, SandboxError, SandboxUnavailable, SnippetError
from sandbox.embedding import (
    MAX_CODE_SIZE,
    CallCheck,
    FunctionCall,
    Log,
    Marker,
    MemoryAccount,
    Mounted,
    Session,
    Suspended,
    Variables,
    in_slices,
    mounted_again,
    preload,
)

Guard: TypeAlias = Callable[[str, Scope], Awaitable[str | None]]
"""Gives its reason to deny some code, if it has one."""

_MAX_ASSIGNED_NAMES = _NAME_LENGTH = 100
_ESCAPED_LINE_BREAKS = SnippetError(
    "syntax",
    "The code was not run: it came as one line, with a backslash and n for each line break, so a "
    "comment would hide all that follows it. Send it with real line breaks.",
)
_PRELUDES = {
    "lua": Path(__file__).parent / "prelude" / "agent_tool.lua",
    "python": Path(__file__).parent / "prelude" / "agent_tool.py",
}


class CodeExecutor:
    """Owns one conversation's sandbox. No process starts until the first snippet."""

    def __init__(self, idle: IdleGuests, hook: ToolHook | None, *, is_root: bool) -> None:
        self.replacements = Replacements()
        self.marker: Marker | None = None
        """With one, the dates and decimals that come out of Python keep their types."""
        self._idle = idle
        self._hook = hook
        self._names: SandboxNames | None = None
        self._session: Session | None = None
        self._options: dict[str, Any] = {}
        self._file_memory = MemoryAccount() if is_root else None
        """The host asked for a root agent's files, so only `sandbox_disk` bounds them."""
        self._value_memory = MemoryAccount()
        """Counts the last snippet's value, which may still be checked or become an answer."""

    def configure(self, spec: AgentSpec) -> None:
        """Take on an agent's tools and settings. If its settings change, call `change_to` first."""
        if self._names and self._names.spec is spec:
            return
        config = spec.config
        if not (language := config.language):
            raise ConfigError(f'{spec.name} runs no code: pass language="lua" or "python"')
        if _session_options(config) != self._options:
            self._replace_session(config, None, self.files, self.mounts)
        self._names = SandboxNames(spec, language, self._hook)

    async def change_to(self, spec: AgentSpec) -> list[str]:
        """Move to the kind of process that new settings call for, as a notebook does between turns.

        Returns:
            The names of the variables that could not be taken along.

        Raises:
            ConfigError: The sandbox cannot work under those settings. It is then as it was.
        """
        language = spec.config.language
        if not language or (options := _session_options(spec.config)) == self._options:
            return []
        if not (self._session or options["allow_imports"]):
            return []  # there is nothing to take along, and no import that could fail
        names, old = SandboxNames(spec, language, self._hook), self._session
        with _as_config_error():
            new = await moved_session(
                old, self._options, options | {"file_memory": self._file_memory}, names.interface
            )
        self.clear()
        self._session, self._options, self._names = new, options, names
        return new.lost_after_restore

    async def evaluate(self, request: str | FunctionCall, memory: MemoryAccount) -> Result:
        """Look into the sandbox between turns. No guard, budget or listener hears of it."""
        assert self._session and self._names
        self._idle.forget(self._session)
        with _as_config_error():
            result = await evaluate(
                self._session, request, self._names.interface, memory, self.marker
            )
        self.replacements.note_script(result)
        await self.park()
        return result

    async def check(self, spec: AgentSpec, code: str) -> list[SnippetError]:
        self.configure(spec)
        assert self._session and self._names
        self._idle.forget(self._session)
        with _as_config_error():
            names = self._names
            return await self._session.check(code, names.interface, calls=names.call_check)

    async def describe_replacement(self, spec: AgentSpec, memory: MemoryAccount) -> str:
        """Say what a model has lost with its guest, if it has yet to be told of that."""
        if not (self._session and spec.config.language):
            return ""
        if not self._names:
            self.configure(spec)
        assert self._names
        self._idle.forget(self._session)
        found = None
        # The model may need no sandbox. If it does, its snippet meets the same error.
        with suppress(SandboxError):
            found = await self._session.prepare(self._names.interface, MemoryAccount(memory))
        return self.replacements.notice(found)

    def attach(self, spec: AgentSpec, attachments: Attachments) -> None:
        """Put inputs and files in the sandbox, before its next snippet."""
        self.configure(spec)
        assert self._session
        if attachments.files is not None:
            try:
                with _as_config_error():
                    self._session.add_files(attachments.files, attachments.mounts)
            except ValueError as error:  # they do not fit beside the files that it has
                raise CancelCall(
                    Reason.raised("failed", "The files cannot be added", error)
                ) from None
        self._session.add_inputs(attachments.inputs)

    async def run(
        self,
        script: ScriptTask,
        guard: Guard | None,
        delegator: Delegator,
        turn: Scope,
        action: Action,
    ) -> ExecutedSnippet:
        """Run one snippet, if the rate limit and the agent's guard allow it, or resume one.

        At `sandbox_timeout` the session kills the snippet's process, and cancels the calls that it
        is waiting on with all below those. The snippet's casts and long-lived agents end here.
        """
        assert self._session and self._names
        code = as_text(script.code, MAX_CODE_SIZE)  # only code that is too long to run is cut
        with turn.child("snippet", self._names.language, code, call=action.id) as scope:
            self.release_value()
            scope.memory = self._value_memory = MemoryAccount(turn.memory)
            timeout = self._names.spec.config.sandbox_timeout or math.inf
            if action.is_resumed:
                refusal, time_left = None, _rounded(timeout - action.seconds_used)
                _track_earlier_sub_agents(delegator, action, scope)
            elif has_escaped_line_breaks(script.code, self._names.language):
                refusal, time_left = _ESCAPED_LINE_BREAKS, 0
            else:
                await scope.run.rate_limiter.admit_snippet(scope)
                refusal, time_left = await _ask_guard(guard, script, scope, timeout)
            if refusal:
                snippet = ExecutedSnippet(Result(error=refusal), scope.node, ran=False)
            else:
                calls = SnippetCalls(self._names, self._session, delegator, scope, action)
                code_to_run = None if action.is_resumed else script.code
                is_checked = script.by_model and self._names.can_have_effects
                check = self._names.call_check if is_checked else None
                result = await self._execute(code_to_run, calls, scope, time_left, check)
                value = calls.answer.value if calls.answer else result.value
                if self.marker:
                    result = await with_exact_value(result, value, self.marker)
                    value = result.value
                snippet = ExecutedSnippet(result, scope.node, bool(calls.answer), value)
                snippet = await in_slices(with_media, snippet, calls.media)
                if not (result.error and result.error.kind in ("syntax", "mistake")):
                    delegator.records.forget_actions(lambda other: other != action.id)
            _fill_in_node(snippet)
            if snippet.was_killed:
                await abort_all(scope.background)
            await scope.run.checkpointer.wait_for_variables(self._session)
        return snippet

    async def _execute(
        self,
        code: str | None,
        calls: SnippetCalls,
        scope: Scope,
        seconds: float,
        check: CallCheck | None,
    ) -> Result:
        """Run `code`, or else resume the unfinished snippet, until it ends or pauses."""
        assert self._session and self._names
        session, cpu = self._session, self._names.spec.config.sandbox_cpu
        deadline, output, media = anyio.current_time() + seconds, "", list[Media]()

        async def emit(text: str) -> None:
            scope.emit(OutputDelta(scope.node, text))

        def set_time_left(seconds: float) -> None:
            nonlocal deadline
            deadline = anyio.current_time() + seconds
            session.set_time_left(seconds)

        holding = partial(scope.host_call.resumption.holding, set_time_left)
        is_heard = any(listener.deltas or listener.output for listener in scope.listeners)
        on_output = emit if is_heard else None
        resume = partial(session.continue_run, make_open_calls=True)
        self._idle.forget(session)
        start = partial(session.run, check=check, marker=self.marker)
        while True:
            run = resume if code is None else partial(start, code)
            try:
                with _as_config_error(), holding(seconds) as timeout:
                    result = await run(
                        calls, timeout=timeout, memory=scope.memory, cpu=cpu, on_output=on_output
                    )
            except Suspended as suspended:
                output, media = output + suspended.output, media + suspended.images
                if pending := await calls.take_pending(suspended.calls):
                    so_far = Result(output=calls.notes + output, media=media)
                    scope.node.output = so_far.output
                    await in_slices(with_media, ExecutedSnippet(so_far, scope.node), calls.media)
                    raise Paused(pending) from None
                # Its calls only waited for one that has since ended, or that it has cancelled.
                code, seconds = None, _rounded(deadline - anyio.current_time())
            else:
                if calls.notes or output or media:
                    output, media = calls.notes + output + result.output, media + result.media
                    result = replace(result, output=output, media=media)
                return result

    @property
    def unfinished_code(self) -> str:
        return (self._session and self._session.unfinished_code) or ""

    async def abandon_run(self) -> None:
        if self._session:
            self._idle.forget(self._session)
            await self._session.abandon_run()

    @property
    def log(self) -> Log | None:
        return self._session.log if self._session else None

    def release_value(self) -> None:
        self._value_memory.give_back()

    @property
    def variables(self) -> Variables | None:
        return self._session.variables if self._session else None

    @property
    def files(self) -> Mapping[str, bytes] | None:
        """The files in the working folder, or `None` if the sandbox has no folder."""
        return self._session.files if self._session else None

    def take_rewritten_files(self) -> dict[str, bytes]:
        return self._session.take_rewritten_files() if self._session else {}

    @property
    def mounts(self) -> Mapping[str, Mounted]:
        return self._session.mounts if self._session else {}

    @property
    def removed_from_mounts(self) -> set[str]:
        return self._session.removed_from_mounts if self._session else set()

    async def changes(self) -> dict[str, Changes]:
        assert self._session
        changes: dict[str, Changes] = {}
        with anyio.CancelScope(shield=True):  # a turn that was cancelled reports them too
            changes |= await self._session.changes()
        return changes

    def leave_sandbox(self, kept: KeptSandboxes, top_id: str, id: str) -> None:
        if session := self._session:
            self._session = None
            kept.keep(top_id, id, session, self._options)

    def restore(
        self,
        spec: AgentSpec,
        checkpoint: Checkpoint,
        given: Mapping[str, Mounted],
        kept: KeptSandboxes,
        id: str,
    ) -> None:
        """Start from a stored sandbox, or its own guest. This comes before the first snippet."""
        variables = checkpoint.variables
        if variables and variables.language != spec.config.language:
            raise ConfigError(
                f"this conversation's variables are {variables.language.title()}'s, and "
                f'{spec.name} no longer writes that: resume it with language="{variables.language}"'
            )
        if not spec.config.language:
            return
        options = _session_options(spec.config)
        try:
            mounts = mounted_again(checkpoint.mounts, given)
        except ValueError as error:
            raise ConfigError(f"this conversation cannot be resumed: {error}") from None
        if session := kept.take(id, options, checkpoint, mounts):
            self._session, self._options = session, options
        else:
            self._replace_session(spec.config, variables, checkpoint.files, mounts, checkpoint.log)

    async def park(self) -> None:
        if self._session:
            await self._idle.park(self._session)

    async def forget_variables(self, but: Collection[str], *, keep_last_calls: bool) -> None:
        """End the process. The files stay as they are."""
        self.replacements = Replacements()
        if self._session:
            self._idle.forget(self._session)
            with anyio.CancelScope(shield=True), _as_config_error():
                await self._session.forget_variables(but, keep_last_calls=keep_last_calls)

    def clear(self) -> None:
        """End the process, and forget the variables and the files."""
        self.replacements = Replacements()
        if self._session:
            self._idle.forget(self._session)
            self._session.reset()

    def _replace_session(
        self,
        config: Config,
        variables: Variables | None,
        files: Mapping[str, bytes] | None,
        mounts: Mapping[str, Mounted],
        log: Log | None = None,
    ) -> None:
        files = None if files is None else dict(files)
        self.clear()
        options = _session_options(config)
        try:
            with _as_config_error():
                self._session = Session(
                    **options,
                    variables=variables,
                    files=files,
                    log=log,
                    mounts=mounts,
                    file_memory=self._file_memory,
                )
        except ValueError as error:  # such as a module with a name that the language cannot have
            raise ConfigError(str(error)) from error
        self._options = options


def preload_imports(config: Config) -> None:
    """Have an agent's imports load while its model writes."""
    if config.language == "python":
        preload(
            "python",
            allow_imports=config.allow_imports,
            isolation=config.isolation,
            prelude=_PRELUDES["python"],
            dataframes=config.dataframes,
        )


def _session_options(config: Config) -> dict[str, Any]:
    assert config.language
    is_python = config.language == "python"
    return {
        "language": config.language,
        "limits": Limits(
            memory=config.sandbox_memory,
            disk=config.sandbox_disk,
            max_concurrent_calls=config.max_concurrent_calls,
        ),
        "allow_imports": frozenset(config.allow_imports if is_python else ()),
        "isolation": config.isolation,
        "prelude": _PRELUDES[config.language],
        "dataframes": config.dataframes and is_python,
        "setup": config.setup,
        "modules": dict(config.modules),
        "timezone": config.timezone,
    }


async def _ask_guard(
    guard: Guard | None, script: ScriptTask, scope: Scope, timeout: float
) -> tuple[SnippetError | None, float]:
    """Return why a snippet may not run, if it may not, and how much of its `timeout` is left."""
    if not guard:
        return None, timeout
    with anyio.move_on_after(timeout) as clock:
        if denial := await guard(script.code, scope):
            return SnippetError("refused", f"The code was not run: {denial}"), 0
        return None, _rounded(clock.deadline - anyio.current_time())
    message = f"The code was not run: its guard ran past the timeout of {timeout:g} s"
    return SnippetError("timeout", message), 0


def _rounded(seconds: float) -> float:
    """Keep the time that is left short, since it appears in the message of a timeout."""
    return max(round(seconds, 2), 0)


def _track_earlier_sub_agents(delegator: Delegator, action: Action, scope: Scope) -> None:
    """Have a kill also end the long-lived agents that the snippet started before it paused."""
    for id, mailbox in delegator.mailboxes.items():
        if id not in action.earlier_sub_agents:
            scope.track(mailbox)


def _fill_in_node(snippet: ExecutedSnippet) -> None:
    node, result = snippet.node, snippet.result
    node.output = result.output
    node.details["assigned"] = [
        name[:_NAME_LENGTH] for name in result.assigned[:_MAX_ASSIGNED_NAMES]
    ]
    for key, names in (("lost", result.lost), ("reset", result.reset)):
        if names:
            node.details[key] = [name[:_NAME_LENGTH] for name in names[:_MAX_ASSIGNED_NAMES]]
    if result.replaced:
        node.details["replaced"] = True
    if result.error:
        node.fail(result.error.kind, str(result.error))
        if result.error.line:
            node.details["line"] = result.error.line
    elif snippet.value is not None:
        node.result = as_text(snippet.described_value, PREVIEW_LENGTH)


@contextmanager
def _as_config_error() -> Iterator[None]:
    try:
        yield
    except Suspended:
        raise
    except SandboxUnavailable as error:  # this is no mistake, and it ends only the one call
        raise CancelCall(
            Reason("unavailable", f"The code was not run: {error}", cause=error)
        ) from error
    except SandboxError as error:
        raise ConfigError(str(error)) from error
