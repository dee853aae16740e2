"""The loop: ask the model, do what it says, tell it what happened, until it answers."""

import itertools
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.messages import ModelResponse, ToolCallPart

from orchestrator._definitions.config import Config
from orchestrator._definitions.errors import Refusal
from orchestrator._definitions.outcome import Ok
from orchestrator._definitions.reason import Reason
from orchestrator._definitions.saved import Progress
from orchestrator._definitions.text import as_json, as_text
from orchestrator._delegating.agent_tool import as_pair
from orchestrator._delegating.caller import Caller
from orchestrator._delegating.frame import Frame
from orchestrator._runtime import feedback, fences
from orchestrator._runtime.backend import Backend
from orchestrator._runtime.briefing import FINAL_RESULT, RUN_CODE, Briefing
from orchestrator._runtime.history import History
from orchestrator._runtime.results import checked
from orchestrator._runtime.workbench import Snippet


@dataclass(frozen=True)
class Step:
    """What came of one thing that the model asked for."""

    report: str
    """What the model is told."""
    failure: Reason | None = None
    answer: Ok | None = None


def _failed(report: str) -> Step:
    return Step(report, Reason("reached_max_retries", report))


@dataclass
class Turn:
    config: Config
    briefing: Briefing
    backend: Backend
    history: History
    caller: Caller
    frame: Frame
    progress: Progress
    run_snippet: Callable[[str], Awaitable[Snippet]]
    save: Callable[[], Awaitable[None]]
    """Comes before all that costs or has effects, so that a crash hides none of it."""

    async def take(self) -> Any:
        """Go on from the end of the history."""
        try:
            return await self._loop()
        except Refusal as refusal:
            self.history.answer_the_rest(f"Not run: {refusal.reason.message}")
            raise
        except BaseException:
            self.history.answer_the_rest("Cancelled before it finished.")
            self.history.say("(That task was cancelled. Do not go on with it unless asked to.)")
            raise

    async def _loop(self) -> Any:
        config, progress = self.config, self.progress
        while progress.iterations != config.max_iterations:
            await self.save()
            response = await self.backend.request(
                self.history.messages[:],
                config.model_settings,
                self.briefing.parameters,
                self.frame,
            )
            self.history.record(response)
            steps = await self._act(response)
            if steps[-1].answer:
                return steps[-1].answer.value
            failure = next((step.failure for step in steps if step.failure), None)
            progress.iterations += not failure
            failures = progress.failures = progress.failures + 1 if failure else 0
            if failure and config.max_retries is not None and failures > config.max_retries:
                message = f"The agent gave up after {failures} failed tries. {failure.message}"
                raise Refusal(replace(failure, message=message))
        taken = progress.iterations
        message = f"The agent took all its {taken} steps (max_iterations) and gave no answer."
        raise Refusal(Reason("reached_max_iterations", message))

    async def _act(self, response: ModelResponse) -> list[Step]:
        if response.tool_calls:
            return await self._call_tools(response.tool_calls)
        steps = await self._read_text(response)
        if not steps[-1].answer:
            self.history.say("\n\n".join(step.report for step in steps))
        return steps

    async def _call_tools(self, calls: list[ToolCallPart]) -> list[Step]:
        """In order, except that contracts that stand side by side run side by side."""
        steps = []
        for native, group in itertools.groupby(calls, self._is_contract):
            for batch in [list(group)] if native else [[call] for call in group]:
                await self.save()
                done = await self._call_contracts(batch) if native else [await self._call(batch[0])]
                for call, step in zip(batch, done, strict=True):
                    self.history.answer(call, step.report)
                steps += done
                if steps[-1].answer:
                    self.history.answer_the_rest("Not run: you had already given your answer.")
                    return steps
        return steps

    def _is_contract(self, call: ToolCallPart) -> bool:
        return call.tool_name in self.briefing.contracts

    async def _call(self, call: ToolCallPart) -> Step:
        tools = self.briefing.parameters.tool_defs
        if call.tool_name not in tools:
            known = f"Your tools are {', '.join(tools)}." if tools else "Reply with text."
            where = (
                " Functions and sub-agents are called from code." if self.config.language else ""
            )
            return _failed(f"There is no tool {as_json(call.tool_name, 100)}. {known}{where}")
        try:
            arguments = _arguments(call)
        except TypeError as error:
            return _failed(str(error))
        if call.tool_name == FINAL_RESULT:
            return self._answer(self.briefing.result_in(arguments))
        if not isinstance(arguments.get("code"), str):
            return _failed(f'{RUN_CODE} takes one argument, "code", which is a string.')
        return await self._run(arguments["code"])

    async def _call_contracts(self, calls: list[ToolCallPart]) -> list[Step]:
        steps: dict[int, Step] = {}
        valid = {}
        for index, call in enumerate(calls):
            target = self.briefing.contracts[call.tool_name]
            try:
                valid[index] = (target, target.bind([], _arguments(call)))
            except TypeError as error:
                steps[index] = _failed(str(error))
        outcomes = await self.caller.call_all(
            list(valid.values()),
            self.frame,
            self.config.max_sub_agents,
            self.config.sandbox_timeout,
        )
        for index, outcome in zip(valid, outcomes, strict=True):
            steps[index] = Step(as_text(as_pair(outcome)[1], self.config.max_message_length))
        return [steps[index] for index in range(len(calls))]

    async def _read_text(self, response: ModelResponse) -> list[Step]:
        language = self.config.language if self.config.protocol == "text" else None
        reply = fences.parse(response.text or "", language)
        if not reply.text:
            return [_failed("Your reply was empty. Carry on with the task, or give your answer.")]
        if language and (blocks := reply.code(language)):
            return await self._run_blocks(blocks)
        if language and any(block.tag in fences.LANGUAGES for block in reply.blocks):
            return [
                _failed(
                    f"Only {language.title()} runs here: write a ```{language} block. If that code "
                    "was your answer, pass it to finish() as a string."
                )
            ]
        return [
            self._answer(_data_in(reply, self.briefing) if self.briefing.returns else reply.text)
        ]

    async def _run_blocks(self, blocks: list[fences.Block]) -> list[Step]:
        if not blocks[-1].closed:
            return [_failed("Your code block was cut off, so nothing ran. Send a shorter one.")]
        await self.save()
        steps = []
        for block in blocks:
            steps.append(await self._run(block.text))
            if steps[-1].answer:
                break
            if steps[-1].failure and block is not blocks[-1]:
                return [*steps, Step("The blocks after that one did not run.")]
        return steps

    async def _run(self, code: str) -> Step:
        snippet = await self.run_snippet(code)
        if snippet.finished:
            return self._answer(snippet.value)
        report = feedback.report(snippet, self.config)
        return _failed(report) if snippet.result.error else Step(report)

    def _answer(self, value: Any) -> Step:
        try:
            return Step("Your answer was given.", answer=Ok(checked(value, self.briefing.returns)))
        except Refusal as refusal:
            return Step(f"{refusal.reason.message}. Answer again.", refusal.reason)


def _arguments(call: ToolCallPart) -> dict[str, Any]:
    try:
        arguments = json.loads(call.args or "{}") if isinstance(call.args, str) else call.args or {}
    except (ValueError, RecursionError) as error:
        raise TypeError(f"The arguments of {call.tool_name} are not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise TypeError(f"The arguments of {call.tool_name} must be a JSON object.")
    return arguments


def _data_in(reply: fences.Reply, briefing: Briefing) -> Any:
    """The JSON in a reply that should have been data; or else its text, for the check to judge."""
    assert briefing.returns
    if briefing.returns.json.get("type") != "string":
        for text in (reply.text, *(block.text for block in reply.blocks)):
            with suppress(ValueError, RecursionError):
                return json.loads(text)
    return reply.text
