"""The main loop: ask the model, do what it says, tell it what happened, until it answers."""

import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import ModelRequestParameters

from orchestrator._core.code.agent_tool import as_pair
from orchestrator._core.conversation.turn_state import CONTRACTS, TurnState
from orchestrator._core.delegation.delegator import Delegator
from orchestrator._core.requests.compactor import Compactor
from orchestrator._core.requests.model_requests import MeteredModel, discard_last_reply
from orchestrator._core.requests.prompt_fitter import PromptFitter
from orchestrator._core.tree.scope import Scope
from orchestrator._limits.tree_limits import cancelling_if_refused
from orchestrator._model.history.history import History
from orchestrator._model.prompts import feedback
from orchestrator._model.prompts.prompt import FINAL_RESULT, RUN_CODE, Prompt
from orchestrator._model.prompts.quoting import cut_quoted, quoted
from orchestrator._model.providers.attempts import refuses_a_tool_choice
from orchestrator._model.replies import fences, last_request, replies
from orchestrator._records.errors import CancelCall, Paused
from orchestrator._records.outcome import Cancel, Ok, media_for_a_model
from orchestrator._records.reason import Reason
from orchestrator._records.snippet import ExecutedSnippet
from orchestrator._records.text import as_json, as_text
from orchestrator._records.trace import CORRECTED, PREVIEW_LENGTH
from orchestrator._spec.declarations.config import Config, fenced_language
from orchestrator._spec.reading.tasks import ScriptTask
from orchestrator._spec.validation.schema import check_result, checked_within
from sandbox import Media
from sandbox.embedding import Mismatch, split_images


@dataclass(frozen=True)
class Step:
    """What came of one thing that the model asked for."""

    report: str
    """What the model is told."""
    failure: Reason | None = None
    answer: Ok | None = None
    media: Sequence[Media] = ()
    """What the model is shown with the report."""
    is_as_expected: bool = False
    """Whether all of it succeeded and gave nothing to read, so that it cannot change an answer."""


_UNSEEN_RESULTS = (
    "Your answer was not taken, because you gave it before you had seen the results of the rest of "
    "that reply. Read them, and then answer again."
)


def _failed(report: str) -> Step:
    """Make a failed step, with the reason that the turn ends with if it was the last try."""
    return Step(report, Reason("reached_max_retries", report))


def _may_answer(steps: list[Step], others: int) -> bool:
    """An answer stands only if the other parts of its reply have all run, and shown nothing new."""
    return sum(step.is_as_expected for step in steps) == others


@dataclass(kw_only=True)
class Turn:
    """One turn of an agent that a model drives. The task is already at the end of the history."""

    config: Config
    prompt: Prompt
    parameters: ModelRequestParameters
    """Those of the prompt, with the instructions for this turn."""
    current_prompt: Callable[[], Awaitable[tuple[Prompt, ModelRequestParameters]]] | None
    """Gives those two again, if a server can change its tools in the middle of the turn."""
    model: MeteredModel
    history: History
    delegator: Delegator
    scope: Scope
    state: TurnState
    run_snippet: Callable[[ScriptTask], Awaitable[ExecutedSnippet]]
    describe_replacement: Callable[[], Awaitable[str]]
    """Says what the model has lost, if its guest has been replaced without its knowing."""
    steering: list[str]
    """What the user has said since the last request. The host adds to this at any time."""
    save: Callable[[], Awaitable[None]]
    """Writes a checkpoint. It comes before all that costs or has effects, so a crash hides none."""
    check_answer: Callable[[Any], Awaitable[Reason | None]] | None
    """Gives the agent's own reason to reject an answer that has the required shape."""

    async def run(self) -> Any:
        """Return the model's answer, or raise `CancelCall`."""
        with self._reporting_an_early_end(), self.scope.host_call.resumption.guard():
            while self._may_take_a_step():
                # After a pause or a crash, the model's last reply may not have been dealt with.
                steps = await self._act(self.history.open_response or await self._ask_model())
                if answer := steps[-1].answer:
                    return answer.value
                self._count(steps)
            if self.config.answer_at_max_iterations:
                return await self._last_answer()
            raise self._out_of_steps()

    def _may_take_a_step(self) -> bool:
        """A turn may be resumed under a lower limit. The step that it is in is still finished."""
        progress, limit = self.state.progress, self.config.max_iterations
        if limit is None or progress.iterations < limit:
            return True
        return bool(self.history.open_response) and not progress.asked_to_answer

    def _out_of_steps(self, *details: str) -> CancelCall:
        taken = self.state.progress.iterations
        message = f"The agent took all its {taken} steps (max_iterations) and gave no answer."
        return CancelCall(Reason("reached_max_iterations", " ".join([message, *details])))

    async def _last_answer(self) -> Any:
        """Ask once more, for an answer alone. Nothing else in the reply is acted on."""
        self.scope.node.details["reached_max_iterations"] = True
        if not self.state.progress.asked_to_answer:
            self.state.progress.asked_to_answer = True
            self.history.say(last_request.note(self.prompt))
        response = self.history.open_response or await self._ask_for_an_answer()
        self._raise_if_refused(response)
        try:
            answer = last_request.answer_in(response, self.config, self.prompt)
        except CancelCall as cancel:
            step = _failed(cancel.reason.message)
        else:
            step = await self._answer(answer)
        if not step.answer:
            discard_last_reply(self.scope)
            self.history.reject(last_request.NOT_TAKEN)
            raise self._out_of_steps(step.failure.message if step.failure else "")
        self.history.answer_the_rest(step.report)
        return step.answer.value

    async def _ask_for_an_answer(self) -> ModelResponse:
        """Forbid other calls, unless the model or its server refuses a choice of tool."""
        if self.model.client.can_be_forced or not self.parameters.output_tools:
            try:
                return await self._ask_model(last_request.settings(self.config, self.prompt))
            except CancelCall as failure:
                if not refuses_a_tool_choice(failure.reason.cause):
                    raise
        return await self._ask_model()

    async def _ask_model(self, settings: Mapping[str, Any] | None = None) -> ModelResponse:
        if self.current_prompt:
            self.prompt, self.parameters = await self.current_prompt()
        self._report_lost_casts()
        if notice := await self.describe_replacement():
            self.history.add_to_report(notice)
        while self.steering:
            self.history.say(self.steering.pop(0))
        self._count_memory()
        await self.save()
        compactor = Compactor(
            config=self.config,
            model=self.model,
            history=self.history,
            scope=self.scope,
            save=self.save,
        )
        settings = settings or self.config.model_settings
        fitter = PromptFitter(compactor, settings, self.parameters)
        while True:
            messages = await fitter.messages()
            try:
                response = await self.model.request(
                    messages,
                    settings,
                    self.parameters,
                    self.scope,
                    on_stop=self.history.record,
                    native_tools=self.config.native_tools,
                )
            except CancelCall as failure:
                await fitter.learn_or_raise(failure)
                continue
            if fitter.accept(response):
                language = fenced_language(self.config)
                return self.history.record(replies.without_invented_output(response, language))
            discard_last_reply(self.scope)

    def _report_lost_casts(self) -> None:
        """After a crash, the calls that a snippet waits for resume, but its casts do not."""
        if lost := self.state.lost_messages:
            self.state.lost_messages = {}
            self.scope.run.checkpointer.record_reported(lost)
            if casts := [node for node in lost.values() if node.details.get("cast")]:
                self.history.say(feedback.lost_messages(casts))

    @contextmanager
    def _reporting_an_early_end(self) -> Iterator[None]:
        try:
            yield
        except Paused:
            raise
        except BaseException as error:
            keeps_variables = self.config.binding_scope == "conversation"
            self.state.report_early_end(error, self.history, keeps_variables)
            raise

    def _count_memory(self) -> None:
        """Count what the last step added to the history. With no room for it, the turn ends."""
        with cancelling_if_refused():
            self.scope.memory.take(self.history.uncounted_bytes)
        self.history.uncounted_bytes = 0

    def _count(self, steps: list[Step]) -> None:
        """Count a reply as an iteration or as a failure, and give up after too many failures."""
        progress, max_retries = self.state.progress, self.config.max_retries
        failure = next((step.failure for step in steps if step.failure), None)
        if not failure:
            progress.iterations, progress.failures = progress.iterations + 1, 0
            return
        progress.failures += 1
        if max_retries is not None and progress.failures > max_retries:
            message = f"The agent gave up after {progress.failures} failed tries. {failure.message}"
            raise CancelCall(replace(failure, message=message))

    async def _act(self, response: ModelResponse) -> list[Step]:
        self._raise_if_refused(response)
        if report := replies.early_end(response):
            discard_last_reply(self.scope)
            self.history.reject(report)
            return [_failed(report)]
        if response.tool_calls:
            return await self._call_tools(response)
        steps = await self._read_text(response)
        if steps[-1].failure:
            discard_last_reply(self.scope)
        if not steps[-1].answer:
            media = [each for step in steps for each in step.media]
            self.history.report_output("\n\n".join(step.report for step in steps), media)
        return steps

    def _raise_if_refused(self, response: ModelResponse) -> None:
        if refusal := replies.refusal(response):
            discard_last_reply(self.scope)
            raise CancelCall(refusal)

    async def _call_tools(self, response: ModelResponse) -> list[Step]:
        """Make the calls in order. Calls to contracts that are next to each other run at once."""
        steps: list[Step] = []
        for are_contracts, group in itertools.groupby(self.history.unanswered, self._is_contract):
            for batch in [list(group)] if are_contracts else [[call] for call in group]:
                await self.save()
                if are_contracts:
                    done = await self._call_contracts(batch)
                else:
                    may_answer = _may_answer(steps, replies.others_than(batch[0], response))
                    done = [await self._call(batch[0], may_answer)]
                for call, step in zip(batch, done, strict=True):
                    self.history.answer(call, step.report, step.media)
                steps += done
                if steps[-1].answer:
                    self.history.answer_the_rest("Not run: you had already given your answer.")
                    return steps
        return steps

    def _is_contract(self, call: ToolCallPart) -> bool:
        return call.tool_name in self.prompt.contracts

    async def _call(self, call: ToolCallPart, may_answer: bool) -> Step:
        tools = self.prompt.parameters.tool_defs
        if call.tool_name not in tools:
            known = f"Your tools are {', '.join(tools)}." if tools else "Reply with text."
            where = (
                " Functions and sub-agents are called from code." if self.config.language else ""
            )
            return _failed(f"There is no tool {as_json(call.tool_name, 100)}. {known}{where}")
        try:
            arguments = replies.arguments_of(call)
        except TypeError as error:
            return _failed(str(error))
        if call.tool_name == FINAL_RESULT:
            answer = self.prompt.result_in(arguments)
            return await self._answer(answer) if may_answer else Step(_UNSEEN_RESULTS)
        if not isinstance(arguments.get("code"), str):
            return _failed(f'{RUN_CODE} takes one argument, "code", which is a string.')
        return await self._run_code(arguments["code"], may_answer)

    async def _call_contracts(self, calls: list[ToolCallPart]) -> list[Step]:
        steps: dict[int, Step] = {}
        valid, timeout = {}, self.config.sandbox_timeout
        for index, call in enumerate(calls):
            target = self.prompt.contracts[call.tool_name]
            try:
                arguments = replies.arguments_of(call)
                valid[index] = (target, await checked_within(timeout, target.bind, [], arguments))
            except (TypeError, Mismatch) as error:
                steps[index] = _failed(str(error))
        # These have the same bounds as they would have if a snippet made them.
        at_once = self.config.max_sub_agents
        async with self.state.action(CONTRACTS) as action:
            action.record_progress()
            done = await self.delegator.call_all(
                list(valid.values()),
                self.scope,
                at_once,
                self._result_for,
                timeout,
                action.call_id(1),
            )
        for index, (report, media) in zip(valid, done, strict=True):
            steps[index] = self._showing([Media(*each) for each in media], Step(report))
        return [steps[index] for index in range(len(calls))]

    def _result_for(self, outcome: Ok | Cancel) -> tuple[str, list[tuple[bytes, str]]]:
        """Give a contract's report and media as plain data, which a call's record can hold."""
        value, returned = split_images(as_pair(outcome)[1])
        media = list(dict.fromkeys([*media_for_a_model([outcome]), *returned]))
        limit = self.config.max_message_length
        text = as_text(value, limit)
        if isinstance(value, str):  # JSON cannot pass for a note
            text = cut_quoted(quoted(text, is_exposed=bool(self.scope.exposure)), limit)
        calls = [outcome.trace] if outcome.trace and CORRECTED in outcome.trace.details else []
        lines = [*feedback.corrections(calls), text]
        lines += feedback.on_media(outcome.trace, media, self.config) if outcome.trace else []
        return "\n".join(lines), [(each.data, each.media_type) for each in media]

    def _showing(self, media: Sequence[Media], step: Step) -> Step:
        return replace(step, media=media) if media and self.config.vision else step

    async def _read_text(self, response: ModelResponse) -> list[Step]:
        language = fenced_language(self.config)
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
        if report := replies.leaked_call(reply, self.prompt.parameters.tool_defs, language):
            return [_failed(report)]
        if self.check_answer:
            await self.save()  # so that a crash during the check does not lose the reply
        return [await self._answer(replies.answer_in(reply, self.prompt))]

    async def _run_blocks(self, blocks: list[fences.Block]) -> list[Step]:
        if not blocks[-1].closed:
            return [_failed("Your code block was cut off, so nothing ran. Send a shorter one.")]
        await self.save()
        steps = [Step(report) for report in self.state.progress.reports]
        for block in blocks[len(steps) :]:
            self.state.progress.reports = [step.report for step in steps]
            steps.append(await self._run_code(block.text, _may_answer(steps, len(blocks) - 1)))
            if steps[-1].failure and block is not blocks[-1]:
                return [*steps, Step("The blocks after that one did not run.")]
        return steps

    async def _run_code(self, code: str, may_answer: bool) -> Step:
        snippet = await self.run_snippet(ScriptTask(code, by_model=True))
        corrected = snippet.corrected_calls
        # An answer that was written before a person changed a call stands only if it is its result.
        shown = as_text(snippet.value, PREVIEW_LENGTH) if corrected else ""
        if snippet.finished and may_answer and all(call.result == shown for call in corrected):
            step = await self._answer(snippet.value)
            return replace(step, report="\n".join([*feedback.corrections(corrected), step.report]))
        report = feedback.report(snippet, self.config, bool(self.scope.exposure))
        if snippet.result.error:
            step = _failed(report)
        elif snippet.finished:
            step = Step(f"{report}\n{_UNSEEN_RESULTS}")
        else:
            step = Step(report, is_as_expected=not (snippet.has_news or corrected))
        return self._showing(snippet.media, step)

    async def _answer(self, value: Any) -> Step:
        try:
            answer = await check_result(value, self.prompt.returns, self.config.sandbox_timeout)
        except CancelCall as cancel:
            return Step(f"{cancel.reason.message}. Answer again.", cancel.reason)
        try:
            rejection = await self.check_answer(answer) if self.check_answer else None
        except BaseException:
            discard_last_reply(self.scope)  # it has not passed its check
            raise
        if rejection:
            return Step(f"{rejection.message}\nAnswer again.", rejection)
        return Step("Your answer was given.", answer=Ok(answer))
