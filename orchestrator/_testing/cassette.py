"""A model that records another's replies in a file, or plays them back."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import anyio
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import SUPPORTED_NATIVE_TOOLS, AbstractNativeTool
from pydantic_ai.settings import ModelSettings

from orchestrator._model.providers.client import ModelClient, members_of, with_mentioned_tags
from orchestrator._model.providers.native_tools import REPORTS_CALLS, reports_calls
from orchestrator._model.replies.replies import arguments_of
from orchestrator._records.errors import ConfigError
from orchestrator._testing.cassette_file import CassetteWriter, Recording, read_cassette
from orchestrator._testing.matching import Matcher, renamed
from orchestrator._testing.transcripts import Transcript, transcript_of

_REJECTIONS = (400, 413, 422)
"""These are about the request itself, and an agent may recover by sending a shorter one."""
_SHORTEST_CREDENTIAL = 8
_SECONDS_OF_GRACE = 5


class Cassette(WrapperModel):
    """A model that records a real one's replies, or plays them back with no key and no network.

        model = Cassette("tests/refund.json", os.environ.get("RECORD_WITH"))
        outcome = orchestrator.run(Support, "Refund order 17.", model=model)

    Snippets and tools really run. A reply is found by its request, so agents may ask in any order.
    Instructions, tools and tasks must be as they were, apart from timestamps, long ids and long
    fractions, and dates in instructions. A result must have the same words, in any order, but its
    numbers, times and ids may differ. Where a reply quotes such a value of four characters or more,
    it is given the new one.

    Any other request is a `model_error`, whose message shows the difference. Model settings and the
    bytes of attachments are neither stored nor compared. A reply comes whole, and is billed as it
    was when it was recorded.

    Args:
        path: The JSON file.
        model: The model to record, or its name. Its first reply replaces the file. With `None`,
            the file is played back.
        ignore: Regular expressions for other text that changes between runs. What they match in a
            request is neither stored nor compared.

    Raises:
        ConfigError: The file cannot be read, the model cannot be used, or a pattern is not valid.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Model[Any] | str | None = None,
        *,
        ignore: Sequence[str | re.Pattern[str]] = (),
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"a cassette takes the path of its file first, not {path!r}")
        if not isinstance(model, Model | str | None):
            raise ConfigError(f"a cassette records a Model or a model's name, not {model!r}")
        self._ignored, file = _patterns(ignore), Path(path).absolute()
        self._writer: CassetteWriter | None = None
        if model is None:
            super().__init__(_Playback(file, self._ignored))
        else:
            client = ModelClient(model)
            super().__init__(client.model)
            self._writer = CassetteWriter(file, _description(client), _credentials(client.model))

    def prepare_messages(
        self,
        messages: list[ModelMessage],
        model_request_parameters: ModelRequestParameters | None = None,
    ) -> list[ModelMessage]:
        """Leave the messages as they are, so that a recording has nothing of one provider's form.

        Args:
            messages: The conversation so far.
            model_request_parameters: Is not used.

        Returns:
            The same messages.
        """
        return messages

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        """Record one reply, or play one back. The orchestrator calls this.

        Args:
            messages: The conversation so far, which ends with the new request.
            model_settings: The settings for this request. They go only to the recorded model.
            model_request_parameters: The instructions and the tools.

        Returns:
            The reply.

        Raises:
            LookupError: The request was not recorded.
        """
        model, writer, parameters = self.wrapped, self._writer, model_request_parameters
        if not writer:
            return await model.request(messages, model_settings, parameters)
        asked = messages[:-1] if self._is_queued(messages[-1]) else messages
        request = transcript_of(asked, parameters, self._ignored)
        number, started = next(writer.numbers), time.monotonic()
        try:
            prepared = model.prepare_messages(messages, parameters)
            response = await model.request(prepared, model_settings, parameters)
        except ModelHTTPError as error:
            if error.status_code in _REJECTIONS:
                rejection = {"status": error.status_code, "body": error.body}
                writer.add(number, Recording(request, rejection=rejection))
            raise
        except anyio.get_cancelled_exc_class():
            seconds = round(time.monotonic() - started, 1)
            writer.add(number, Recording(request, cancelled_after=seconds))
            raise
        response = replace(response, parts=[_with_parsed_arguments(p) for p in response.parts])
        if not self._is_queued(response):
            writer.add(number, Recording(request, with_mentioned_tags(response, model)))
        return response

    def _is_queued(self, message: ModelMessage) -> bool:
        """A reply that is made in the background is recorded once, when it is done."""
        if not (isinstance(message, ModelResponse) and message.state == "suspended"):
            return False
        return self.wrapped.continuation_delay(message) is not None


class _Playback(Model):
    """Stands in for the recorded model, under its name and with its window."""

    def __init__(self, path: Path, ignored: Sequence[re.Pattern[str]]) -> None:
        self._model, self._recordings = read_cassette(path)
        super().__init__(profile=self._model["profile"], settings=self._model["settings"])
        self._path, self._ignored = path, ignored
        self._matcher = Matcher([each.request for each in self._recordings])
        self._first_difference = ""

    @property
    def model_name(self) -> str:
        return str(self._model["name"])

    @property
    def system(self) -> str:
        return str(self._model["system"])

    @classmethod
    def supported_native_tools(cls) -> frozenset[type[AbstractNativeTool]]:
        return SUPPORTED_NATIVE_TOOLS

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = transcript_of(messages, model_request_parameters, self._ignored)
        if not (match := self._matcher.take(request)):
            raise self._not_recorded(request)
        recording, changes = self._recordings[match[0]], match[1]
        if reply := deepcopy(recording.reply):
            return replace(reply, parts=[_with_values(part, changes) for part in reply.parts])
        if rejection := recording.rejection:
            raise ModelHTTPError(rejection["status"], self.model_name, rejection["body"])
        # Whatever cancelled it then, such as a deadline, gets the time to do so again.
        await anyio.sleep((recording.cancelled_after or 0) + _SECONDS_OF_GRACE)
        raise LookupError(f"{self._path} has no reply to this request, which had been cancelled")

    def _not_recorded(self, request: Transcript) -> LookupError:
        difference = self._matcher.difference(request)
        message = (
            f"this request is not in the cassette {self._path}. If the change is meant, record it "
            f"again. Pass ignore= for text that differs in each run.\n{difference}"
        )
        # A sub-agent's failure changes its caller's next request, which is what a test sees.
        self._first_difference = self._first_difference or difference
        if self._first_difference != difference:
            message += f"\nAn earlier request was not in it either:\n{self._first_difference}"
        return LookupError(message)


def _patterns(ignore: Any) -> list[re.Pattern[str]]:
    try:
        return [re.compile(p) for p in ([ignore] if isinstance(ignore, str) else ignore)]
    except (re.error, TypeError) as error:
        raise ConfigError(f"ignore must be a list of regular expressions: {error}") from None


def _description(client: ModelClient) -> dict[str, Any]:
    """Give the facts about a model that decide which requests an agent makes."""
    members = list(members_of(client.model))
    max_tokens = (client.model.settings or {}).get("max_tokens")
    return {
        "name": members[0].model_name,
        "system": members[0].system,
        "profile": {
            "context_window": client.model.context_window,
            "supports_forced_tool_choice": client.can_be_forced,
            REPORTS_CALLS: all(map(reports_calls, members)),
        },
        "settings": {"max_tokens": max_tokens} if max_tokens else None,
    }


def _credentials(model: Model) -> list[str]:
    """List the providers' keys, which an error's body or a tool's result could quote."""
    clients = [member.provider.client for member in members_of(model) if member.provider]
    keys = [getattr(client, name, None) for client in clients for name in ("api_key", "auth_token")]
    keys += [value for name, value in os.environ.items() if name.endswith("_API_KEY")]
    return [key for key in keys if isinstance(key, str) and len(key) >= _SHORTEST_CREDENTIAL]


def _with_parsed_arguments(part: ModelResponsePart) -> ModelResponsePart:
    """Code inside a string of JSON would be one long line in the file."""
    if isinstance(part, ToolCallPart):
        with suppress(TypeError):  # malformed arguments are played back as they came
            return replace(part, args=cast(Any, arguments_of(part)))
    return part


def _with_values(part: ModelResponsePart, changes: dict[str, str]) -> ModelResponsePart:
    if isinstance(part, TextPart):
        return replace(part, content=cast(str, renamed(part.content, changes)))
    if isinstance(part, ToolCallPart):
        return replace(part, args=renamed(part.args, changes))
    return part
