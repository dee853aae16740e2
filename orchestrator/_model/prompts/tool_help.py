"""What an agent with `tool_docs="on_demand"` is told: a short index, and the answers of `help`."""

import re
from collections.abc import Iterable, Sequence

from orchestrator._model.prompts import tool_docs
from orchestrator._model.prompts.tool_search import Document, SearchIndex, topics
from orchestrator._spec.declarations.tools import Function, Tool
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.settings import did_you_mean
from orchestrator._spec.validation.json_schemas import all_properties
from sandbox.embedding import HostFunction, cut

_INDEX_LENGTH = 8_000
"""How many characters the list of functions may take in a prompt."""
_ANSWER_LENGTH = 20_000
"""How many characters `help` may answer with, unless it was asked about one function."""
_MATCHES, _MATCHES_IN_FULL, _MATCH_LENGTH = 10, 3, 2_000
_TOPICS, _TOPICS_WITHOUT_A_NAMESPACE = 15, 80
_LIKE_A_NAME = re.compile(r"\S*(?:[._]|[a-z][A-Z])\S*")


def index(spec: AgentSpec) -> list[str]:
    """List the functions for a prompt, after the whole instructions of servers and toolsets."""
    listing = _listing(spec.tools, _INDEX_LENGTH)
    from_elsewhere = (tool for tool in spec.tools if tool.server or tool.toolset is not None)
    return [
        *(tool_docs.introduction(tool) for tool in from_elsewhere if tool.description),
        *listing,
    ]


def look_up(spec: AgentSpec, language: str, query: str | None) -> str:
    """Answer `help` for a name, for some words or for nothing, or raise `LookupError`."""
    if not (query := (query or "")[:2000].strip()):
        return "\n".join(_listing(spec.tools, _ANSWER_LENGTH)) or "There are no functions."
    dataframes = spec.config.dataframes
    for tool in spec.tools:
        if tool.is_namespace and tool.name == query:
            return _namespace(tool, language, dataframes)
    functions = [function for tool in spec.tools for function in tool.functions]
    if named := [function for function in functions if function.name == query]:
        return tool_docs.function_in_full(named[0], language, dataframes)
    # What looks like a name is never searched for, or a mistake in it might pass unnoticed.
    found = [function for function in functions if function.name.partition(".")[2] == query]
    if not _LIKE_A_NAME.fullmatch(query):
        found += [functions[position] for position in _index_of(spec).search(query, _MATCHES)]
    if found:
        return _matches(list(dict.fromkeys(found))[:_MATCHES], language, dataframes)
    if " " in query:
        raise LookupError(
            f"there is no function that matches '{query[:100]}'. Try other words, or ask for help "
            "with no words to see what there is."
        )
    suggestion = did_you_mean(query, (function.name for function in functions))
    raise LookupError(
        f"there is no function '{query[:100]}'.{suggestion} To search, give help a few plain words."
    )


def _matches(functions: Sequence[Function], language: str, dataframes: bool) -> str:
    lines = [
        cut(tool_docs.function_in_full(function, language, dataframes), _MATCH_LENGTH)
        for function in functions[:_MATCHES_IN_FULL]
    ]
    if others := functions[_MATCHES_IN_FULL:]:
        lines += ["", "Other matches, whose arguments help gives by name:"]
        lines += map(tool_docs.function_in_brief, others)
    return "\n".join(lines)


def _namespace(tool: Tool, language: str, dataframes: bool) -> str:
    start = [cut(tool_docs.introduction(tool), _ANSWER_LENGTH // 2)] if tool.description else []
    room = _ANSWER_LENGTH - sum(map(len, start))
    in_full = (tool_docs.function_in_full(each, language, dataframes) for each in tool.functions)
    lines = _if_they_fit(in_full, room) or _listing([tool], room)
    return "\n".join([*start, *lines]) or f"{tool.name} has no functions."


def _listing(tools: Sequence[Tool], room: int) -> list[str]:
    """Give each function a line if there is room, or else only its name, or else only topics."""
    functions = (function for tool in tools for function in tool.functions)
    if (lines := _if_they_fit(map(tool_docs.function_in_brief, functions), room)) is not None:
        return lines
    namespaces = [tool for tool in tools if tool.is_namespace]
    plain = [f.name for tool in tools if not tool.is_namespace for f in tool.functions]
    names = [f"In {tool.name}: {', '.join(_members(tool))}" for tool in namespaces]
    if lines := _if_they_fit([", ".join(plain), *names] if plain else names, room):
        return lines
    total = sum(len(tool.functions) for tool in tools)
    lines = [
        f"There are {total:,} functions, which is too many to list. Search for them with help."
    ]
    if plain:
        about = ", ".join(topics(plain, _TOPICS_WITHOUT_A_NAMESPACE))
        lines.append(f"{len(plain):,} are in no namespace, and are about: {about}")
    for tool in namespaces:
        about = ", ".join(topics(_members(tool), _TOPICS))
        lines.append(f"{tool.name} has {len(tool.functions):,}, about: {about}")
    return _if_they_fit(lines, room) or [cut("\n".join(lines), room)]


def _members(tool: Tool) -> list[str]:
    return [function.name.partition(".")[2] for function in tool.functions]


def _if_they_fit(lines: Iterable[str], room: int) -> list[str] | None:
    kept = []
    for line in lines:
        if (room := room - len(line) - 1) < 0:
            return None
        kept.append(line)
    return kept


def _index_of(spec: AgentSpec) -> SearchIndex:
    if SearchIndex not in spec.cache:
        documents = (_document(each, tool) for tool in spec.tools for each in tool.functions)
        spec.cache[SearchIndex] = SearchIndex(documents)
    found: SearchIndex = spec.cache[SearchIndex]
    return found


def _document(function: Function, tool: Tool) -> Document:
    if isinstance(function, HostFunction):
        parameters = [parameter.name for parameter in function.signature.parameters]
    else:
        parameters = list(all_properties(function.inputs))
    description = tool_docs.description_of(function)[:2000]
    summary, *rest = re.split(r"(?<=[.!?])\s|\n\n", description, maxsplit=1)
    about_namespace = tool.description[:200] if tool.is_namespace else ""
    details = " ".join([" ".join(parameters)[:300], about_namespace, *rest])
    return Document(function.name, summary, details)
