"""Copies variables between the notebook and a sandbox, for `-i` and `-o`."""

import re
from collections.abc import Mapping
from typing import Any

from orchestrator._api.chat import Chat
from orchestrator._api.chat_access import conversation_of, evaluate, keep_types
from orchestrator._notebook.magics.cell_text import without_comments_and_strings
from orchestrator._notebook.magics.options import Options, option_for
from orchestrator._records.errors import ConfigError
from orchestrator._spec.reading.tasks import host_attachments
from sandbox.embedding import Exact, FunctionCall, run_in_thread, to_plain

_LUA_BLOCK_OR_LOCAL = re.compile(
    r"\blocal\s+(?=function\s+(?P<function>\w+))"
    r"|\blocal\s+(?P<names>\w+(?:\s*<\s*\w+\s*>)?(?:\s*,\s*\w+(?:\s*<\s*\w+\s*>)?)*)"
    r"|\b(?P<opens>function|do|if|repeat)\b|\b(?P<closes>end|until)\b"
)
_LUA_ATTRIBUTE = re.compile(r"<[^>]*>")


def with_exact_values(chat: Chat, inputs: dict[str, Any], *, is_script: bool) -> dict[str, Any]:
    """Have dates, times, durations and decimals go into Python, and out of a script, unchanged."""
    if conversation_of(chat).spec.config.language != "python":
        return inputs
    if is_script:
        keep_types(chat)
    return {name: Exact(value) for name, value in inputs.items()}


async def blame_option(
    chat: Chat, inputs: Mapping[str, Any], options: Options, *, is_script: bool
) -> None:
    """If one `-i`, `--file` or `--mount` cannot be used, raise an error that names it."""
    spec = conversation_of(chat).spec
    each_alone: list[tuple[str, Any, Any]] = [
        *((f"-i {name}", {name: value}, None) for name, value in inputs.items()),
        *((option_for(each), None, {name: each}) for name, each in (options.files or {}).items()),
    ]
    for option, one_input, one_file in each_alone:
        try:
            await host_attachments(spec, one_input, one_file, for_a_script=is_script)
        except ConfigError as error:
            problem = str(error).partition("cannot be used: ")[2].removeprefix("files: ")
            problem = problem.replace("dataframes=True", "--dataframes")
            raise ConfigError(f"{option}: {problem}") from None


def check_plain(inputs: Mapping[str, Any]) -> None:
    """Name any `-i` that a model could not read in its task."""
    for name, value in inputs.items():
        try:
            to_plain(value)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"-i {name}: {error}") from None


async def copy_out(chat: Chat, names: list[str], code: str, assigned: list[str]) -> dict[str, Any]:
    """Copy all of these variables, or raise. `assigned` lists the globals that `code` has set."""
    is_lua = conversation_of(chat).spec.config.language == "lua"
    hidden = await run_in_thread(lambda: _top_level_locals(code)) if is_lua and names else set()
    copies = {}
    for name in names:
        # An older global of that name is not what the user means.
        if name in hidden and name not in assigned:
            raise ConfigError(
                f"-o {name}: this cell declares it `local`, and a local ends with its cell. "
                "Remove `local` to make it a global."
            )
        result = await evaluate(chat, FunctionCall.reading(name))
        if result.error:
            problem = re.sub(r"^(Name|Type|Value)Error: ", "", result.error.message)
            problem = problem.replace("dataframes=True", "--dataframes").removesuffix(".")
            stop = "" if problem.endswith("?") else "."
            raise ConfigError(f"-o {name}: {problem}{stop} The notebook's variables are unchanged.")
        if is_lua and result.value is None:
            raise ConfigError(
                f"-o {name}: the sandbox has no such global. It is nil, or it was declared "
                "`local`, and a local ends with its cell or its block."
            )
        copies[name] = result.value
    return copies


def _top_level_locals(code: str) -> set[str]:
    bare = without_comments_and_strings(code, "lua")
    found: set[str] = set()
    depth = 0
    for match in _LUA_BLOCK_OR_LOCAL.finditer(bare):
        depth += bool(match["opens"]) - bool(match["closes"])
        if depth == 0 and (names := match["function"] or match["names"]):
            found.update(re.findall(r"\w+", _LUA_ATTRIBUTE.sub("", names)))
    return found
