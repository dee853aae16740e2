"""The one further request that an agent may get at `max_iterations`, to answer from what it has."""

from collections.abc import Mapping
from typing import Any

from pydantic_ai.messages import ModelResponse

from orchestrator._model.prompts.prompt import FINAL_RESULT, Prompt
from orchestrator._model.replies import fences, replies
from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason
from orchestrator._spec.declarations.config import Config, fenced_language

NOT_TAKEN = "That was neither run nor taken as your answer. You had no steps left for that task."


def note(prompt: Prompt) -> str:
    if prompt.parameters.output_tools:
        how = f"by calling {FINAL_RESULT}"
    elif prompt.returns and prompt.returns.json.get("type") != "string":
        how = "as JSON alone"
    else:
        how = "as text"
    return (
        "(You have no steps left for this task, so no more code or calls will run for it. Give "
        f"your answer now, {how}, from what you have. Do not claim what you have not found out.)"
    )


def settings(config: Config, prompt: Prompt) -> Mapping[str, Any] | None:
    """Forbid calls to all tools but `final_result`, with a choice that leaves every tool defined.

    The tools begin the prompt, so a change to them loses the provider's cache and any reasoning.
    """
    if not prompt.parameters.function_tools:
        return config.model_settings
    choice = [FINAL_RESULT] if prompt.parameters.output_tools else "none"
    return {**(config.model_settings or {}), "tool_choice": choice}


def answer_in(response: ModelResponse, config: Config, prompt: Prompt) -> Any:
    """Return the answer in the last reply, not yet checked, or raise `CancelCall`."""
    if replies.early_end(response):
        raise _no_answer("Its last reply was cut off.")
    for call in response.tool_calls:
        if call.tool_name == FINAL_RESULT and prompt.parameters.output_tools:
            if replies.others_than(call, response):
                break
            try:
                return prompt.result_in(replies.arguments_of(call))
            except TypeError as error:
                raise _no_answer(str(error)) from None
    language = fenced_language(config)
    reply = fences.parse(response.text or "", language)
    if not (reply.text or response.tool_calls):
        raise _no_answer("Its last reply was empty.")
    answer = replies.answer_in(reply, prompt)
    has_code = language and reply.code(language) and answer is reply.text
    tools = prompt.parameters.tool_defs
    if response.tool_calls or has_code or replies.leaked_call(reply, tools, language):
        raise _no_answer("Its last reply asked for another step.")
    return answer


def _no_answer(why: str) -> CancelCall:
    return CancelCall(Reason("reached_max_iterations", why))
