"""A cassette's file. It is JSON, in which a text of several lines is written line by line.

A request holds only what it adds to an earlier one, so the file grows as the conversations do.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse

from orchestrator._records.errors import ConfigError
from orchestrator._testing.transcripts import Transcript, TranscriptEntry

_FORMAT = 1
_LINES = "$lines"
_RESPONSE_FIELDS = ("model_name", "provider_name", "pricing_provider", "finish_reason", "state")
_RESPONSE_DETAILS = (
    *("finish_reason", "block_reason", "block_reason_message", "refusal", "annotations"),
)
_PART_FIELDS = (
    *("part_kind", "tool_name", "tool_kind", "tool_call_id"),
    *("args", "content", "outcome", "citations"),
)


@dataclass(frozen=True)
class Recording:
    """One request, and what came of it. Exactly one of the last three is set."""

    request: Transcript
    reply: ModelResponse | None = None
    rejection: dict[str, Any] | None = None
    """The `status` and the `body` with which the provider refused the request."""
    cancelled_after: float | None = None


class CassetteWriter:
    """Writes the whole file after each recording, so that nothing has to be closed."""

    def __init__(self, path: Path, model: dict[str, Any], credentials: Sequence[str]) -> None:
        self._path, self._model, self._credentials = path, model, credentials
        self.numbers = count(1)
        """Requests are numbered as they arrive, so that equal ones get their replies in order."""
        self._first_to_begin: dict[Transcript, int] = {}
        """For each start of a request, the lowest number of one that begins so."""
        self._written: dict[int, str] = {}

    def add(self, number: int, recording: Recording) -> None:
        request = recording.request
        shared, base = self._longest_prefix(request, number)
        data = {
            "number": number,
            "begins_as": {"number": base, "entries": shared} if shared else None,
            "request": [{role: text} for role, text in request[shared:]],
            "reply": recording.reply and _reply_as_data(recording.reply),
            "rejection": recording.rejection,
            "cancelled_after": recording.cancelled_after,
        }
        text = json.dumps(_in_lines(_present(data)), indent=2, ensure_ascii=False, default=str)
        for credential in self._credentials:
            text = text.replace(json.dumps(credential)[1:-1], "[secret]")
        self._written[number] = text
        for start in (request[: n + 1] for n in range(len(request))):
            self._first_to_begin[start] = min(number, self._first_to_begin.get(start, number))
        self._write()

    def _longest_prefix(self, request: Transcript, number: int) -> tuple[int, int]:
        """Return the most entries that an earlier request shares, and that request's number."""
        for shared in range(len(request), 0, -1):
            if (base := self._first_to_begin.get(request[:shared], number)) < number:
                return shared, base
        return 0, 0

    def _write(self) -> None:
        recordings = ",\n".join(text for _, text in sorted(self._written.items()))
        head = f'"cassette": {_FORMAT},\n"model": {json.dumps(self._model)}'
        text = f'{{{head},\n"recordings": [\n{recordings}\n]}}\n'
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_name(f"{self._path.name}.{os.getpid()}.partial")
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(self._path)


def read_cassette(path: Path) -> tuple[dict[str, Any], list[Recording]]:
    """Return the description of the model, and the recordings. Raise `ConfigError` if it cannot."""
    advice = "To record it, give the cassette a model."
    try:
        data = json.loads(path.read_text(encoding="utf-8"), object_hook=_joined)
        if data["cassette"] != _FORMAT:
            raise ValueError(f"its format is {data['cassette']}, and this release reads {_FORMAT}")
        recordings: dict[int, Recording] = {}
        for each in data["recordings"]:
            recordings[each["number"]] = _recording(each, recordings)
        model = {key: data["model"][key] for key in ("name", "system", "profile", "settings")}
        return model, list(recordings.values())
    except FileNotFoundError:
        raise ConfigError(f"there is no cassette at {path}. {advice}") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise ConfigError(f"{path} cannot be read as a cassette ({problem}). {advice}") from None


def _recording(data: dict[str, Any], earlier: dict[int, Recording]) -> Recording:
    base = data.get("begins_as")
    request = earlier[base["number"]].request[: base["entries"]] if base else ()
    request += tuple(TranscriptEntry(*item) for entry in data["request"] for item in entry.items())
    if "rejection" in data:
        return Recording(request, rejection=data["rejection"])
    if "cancelled_after" in data:
        return Recording(request, cancelled_after=float(data["cancelled_after"]))
    [reply] = ModelMessagesTypeAdapter.validate_json(
        json.dumps([data["reply"] | {"kind": "response"}])
    )
    assert isinstance(reply, ModelResponse)
    return Recording(request, reply)


def _reply_as_data(response: ModelResponse) -> dict[str, Any]:
    """Keep only named fields, since others have URLs, signatures and ids of the account."""
    [data] = ModelMessagesTypeAdapter.dump_python([response], mode="json")
    details = data["provider_details"] or {}
    return _present(
        {
            "parts": [_part_as_data(part) for part in data["parts"]],
            "usage": {name: value for name, value in data["usage"].items() if value},
            **{name: data.get(name) for name in _RESPONSE_FIELDS},
            "provider_details": _present({k: details.get(k) for k in _RESPONSE_DETAILS}) or None,
        }
    )


def _part_as_data(part: dict[str, Any]) -> dict[str, Any]:
    data = {name: part[name] for name in _PART_FIELDS if part.get(name) is not None}
    if "content" in part:
        data["content"] = part["content"]
    if "thought_signature" in (part.get("provider_details") or {}):
        # That it has one bears on the estimated size of later requests.
        data |= {"provider_details": {"thought_signature": ""}}
        data |= {"provider_name": part["provider_name"]}
    return data


def _present(data: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in data.items() if value is not None}


def _in_lines(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _in_lines(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_in_lines(item) for item in data]
    return {_LINES: data.split("\n")} if isinstance(data, str) and "\n" in data else data


def _joined(data: dict[str, Any]) -> Any:
    return "\n".join(data[_LINES]) if data.keys() == {_LINES} else data
