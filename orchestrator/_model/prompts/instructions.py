"""An agent's instructions. Equal definitions give equal bytes, so providers can cache them."""

import inspect
import json
import sys
from typing import Any

from orchestrator._model.prompts import definitions, tool_docs, tool_help
from orchestrator._model.prompts.notation import Notation
from orchestrator._records.text import listed
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.reading.agent_spec import AgentSpec, SubAgentSpec
from orchestrator._spec.reading.pydantic_ai_agents import NO_DESCRIPTION, PydanticAIAgent
from orchestrator._spec.validation.schema import Schema
from sandbox.embedding import can_have_folder

_NAMES = {"lua": "Lua 5.4", "python": "Python"}
_LANGUAGE = {
    "lua": """\
`return` a value or `print` it to see it. A `local` ends with its snippet.
There are string, table, math, utf8, coroutine, os.time, os.date, json.encode and json.decode; \
there is no network and no other module. Pass named arguments in a table: `f{name = 1}`.
A null field reads as nil. A null in a list is `json.null`, which you can also use to write one.""",
    "python": """\
The last expression is the snippet's value; `print` works too.
The standard library can be imported; there is no network, and there are no subprocesses.""",
}
_NO_FILES = "There are no files, unless you are told that you have a working folder."
_FOLDER = "You have a working folder. The files that you save there are delivered with your answer."
_DATAFRAMES = """\
You can import pandas, numpy and pyarrow. DataFrames, Series and arrays pass to and from \
functions, sub-agents and `finish` as themselves. As a snippet's value, only the first rows of one \
are shown: print it to see more."""
_CONCURRENCY = """\
`parallel_map(fn, items)` runs fn on each item, {at_once} at a time, and gives the results in order.
Use it for calls that do not depend on each other. fn is a tool, or a function that makes calls.
Its tasks take turns at each call, so have fn return its result, and not update shared variables."""
_VARIABLES = {
    "iteration": "Each snippet starts with no variables.",
    "turn": "Global variables last from snippet to snippet, until you give your answer.",
    "conversation": "Global variables last from snippet to snippet, for the whole conversation.",
}
_OUTCOMES = {
    "lua": """\
A call gives an outcome `r`, with `r.ok`, and `r.value` or else `r.reason.error` and \
`r.reason.message`. `r:unwrap()` gives the value or raises.""",
    "python": """\
A call gives an outcome `r`, with `r.ok`, and `r.value` or else `r.reason["error"]` and \
`r.reason["message"]`. `r.unwrap()` gives the value or raises.""",
}
_AGENT_TOOL = """\
AgentTool.call(Agent, task) -> outcome
    Runs a fresh sub-agent. It knows only its task, which is text or plain data.
{with_inputs}\
AgentTool.parallel({tasks}) -> outcome
    Runs {at_most}tasks at once. The value lists their results in order; one failure fails all.
AgentTool.gather({tasks}) -> list of outcomes
    Runs tasks side by side{width}, and gives one outcome for each.{cap}
AgentTool.pipeline({tasks}) -> outcome
    Runs the steps in order. A task may be a function of the previous step's result.
AgentTool.and_then(outcome, Agent, function) -> outcome
    After an ok, calls the agent with function(value). Passes a failure on.
{long_lived}\
AgentTool.budget() -> {{calls, tokens, cost, duration}}
    What you have left to spend on sub-agents, for each that is limited."""
_WITH_INPUTS = """\
AgentTool.call(Agent, task, inputs, files) -> outcome
    Also hands it data that neither of you has to read: `inputs` maps names to values, which become
    its variables, and `files` lists files of yours, or a folder that you were given. Both can also
    follow the task of parallel, gather, start_link and cast. It works on copies: `r.files` maps the
    name of each file that it wrote to its contents, and `r.removed` lists those that it deleted.
"""
_LONG_LIVED = """\
AgentTool.start_link(Agent) -> outcome of an id
    Starts a sub-agent that remembers its conversation. AgentTool.call(id, message) waits for its
    answer, AgentTool.cast(id, message) does not, and AgentTool.stop(id) ends it.
"""
_TASKS = {"lua": "{{Agent, task}, ...}", "python": "[(Agent, task), ...]"}


def instructions(spec: AgentSpec, returns: Schema | None, most_agents: int | None) -> str:
    """`most_agents` is the `max_tree_agents` that holds for it, which a caller may have set."""
    sections = [spec.instruction]
    if language := spec.config.language:
        sections.append("\n".join([_code(spec.config, language), *_images(spec)]))
        if helpers := definitions.helpers(spec.config):
            sections.append("\n".join(["# Helpers", *helpers]))
        if spec.tools:
            sections.append(_tools(spec, language))
        if spec.sub_agents:
            sections.append(_sub_agents(spec, language, most_agents))
    elif spec.config.timezone != "UTC":
        sections.append(f"The time zone is {spec.config.timezone}.")
    if language or returns:
        sections.append(_answering(spec.config, returns))
    return "\n\n".join(filter(None, sections))


def mcp_instructions(spec: AgentSpec, language: str, *, has_session: bool) -> str:
    """Describe the sandbox to an MCP client's model, which has the tools `repl` and `help`."""
    lines = [spec.fixed_instructions, "", f"Runs {_NAMES[language]} in a sandbox."]
    lines.append(_language(spec.config, language))
    lines += [] if language == "python" and _has_folder(spec.config) else ["There are no files."]
    lines += _images(spec)
    lines.append(_CONCURRENCY.format(at_once=spec.config.max_concurrent_calls))
    lasting = "Global variables last from call to call."
    lines.append(lasting if has_session else "Each call starts with no variables.")
    lines += definitions.helpers(spec.config)
    if spec.tools:
        lines += ["Your code can call these; the tool `help` finds them and gives their arguments."]
    return "\n".join([*lines, *tool_help.index(spec)]).lstrip()


def _code(config: Config, language: str) -> str:
    how = (
        "Call the tool `run_code` to run it."
        if config.protocol == "tools"
        else f"To run it, reply with one fenced block:\n\n```{language}\nprint(1 + 1)\n```\n\n"
        "Then stop: the result comes in the next message."
    )
    lines = [
        f"You can work by writing {_NAMES[language]}, which runs in a sandbox. {how}",
        _language(config, language),
        _FOLDER if language == "python" and _has_folder(config) else _NO_FILES,
    ]
    if language == "python" and config.dataframes:
        lines.append(_DATAFRAMES)
    if language == "python" and config.allow_imports:
        lines.append(f"You can also import {', '.join(config.allow_imports)}.")
    lines.append(_CONCURRENCY.format(at_once=config.max_concurrent_calls))
    lines.append(_VARIABLES[config.binding_scope])
    if config.sandbox_timeout:
        lines.append(
            f"A snippet, with all that it waits on, may take {config.sandbox_timeout:g} s."
        )
    if config.sandbox_cpu:
        lines.append(f"A snippet may compute for {config.sandbox_cpu:g} s, not counting its waits.")
    return "\n".join(["# Code", *lines])


def _language(config: Config, language: str) -> str:
    text = f"{_LANGUAGE[language]}\nLocal time is in the time zone {config.timezone}."
    return text.replace(" and no other module", "") if config.modules else text


def _has_folder(config: Config) -> bool:
    """Say whether a Python sandbox has a working folder on account of installed packages."""
    names = {name.partition(".")[0] for name in config.allow_imports}
    has_packages = config.dataframes or not names <= sys.stdlib_module_names
    return has_packages and can_have_folder(config.isolation)


def _images(spec: AgentSpec) -> list[str]:
    if "show" in {*spec.sub_agents, *(tool.name for tool in spec.tools)}:
        return []
    whom = "you and the user" if spec.config.vision else "the user"
    lines = [f"`show(x)` shows {whom} an image, PDF, audio or video: its bytes, or a function's."]
    if spec.config.language == "python" and _has_folder(spec.config):
        lines.append("It also takes a figure or a PIL image, and `plt.show()` works.")
        lines.append("As in Jupyter, open figures are shown and closed when a snippet ends.")
    return lines


def _tools(spec: AgentSpec, language: str) -> str:
    lines = ["# Functions", "Call these from your code. They need no import."]
    if spec.config.tool_docs == "full":
        return "\n".join([*lines, *tool_docs.in_full(spec, language)])
    lines.append('Before you use one, read its arguments: `print(help("name"))`.')
    lines.append('To find one, search with a few words: `print(help("cancel an order"))`.')
    return "\n".join([*lines, *tool_help.index(spec)])


def _sub_agents(spec: AgentSpec, language: str, most_agents: int | None) -> str:
    lines = ["# Sub-agents", "These are globals in your code, and the only agents that exist."]
    for sub_agent in spec.sub_agents.values():
        lines += _sub_agent(sub_agent, Notation(language, spec.config.dataframes))
    if any(sub_agent.contracts for sub_agent in spec.sub_agents.values()):
        lines.append(
            "A typed call also stands in for an Agent below, with its arguments as the task."
        )
    return "\n".join([*lines, "", _agent_tool(spec, language, most_agents), _OUTCOMES[language]])


def _agent_tool(spec: AgentSpec, language: str, most_agents: int | None) -> str:
    """Offer only what can work with this agent's own sub-agents."""
    sub_agents, width = spec.sub_agents.values(), spec.config.max_sub_agents
    with_sandboxes = [each.name for each in sub_agents if each.spec.has_sandbox]
    with_inputs = _WITH_INPUTS if with_sandboxes else ""
    if 0 < len(with_sandboxes) < len(sub_agents):
        with_inputs += f"    Only {listed(with_sandboxes)} can take these.\n"
    cap = f"\n    At most {most_agents or 0:,} sub-agents may start in all, at any depth."
    return _AGENT_TOOL.format(
        tasks=_TASKS[language],
        at_most=f"up to {width} " if width else "",
        width=f", {width} at a time" if width else "",
        cap="" if most_agents is None else cap,
        with_inputs=with_inputs,
        long_lived=_LONG_LIVED if any(each.takes_free_text for each in sub_agents) else "",
    )


def _description(spec: AgentSpec) -> str:
    """A pydantic-ai agent that has no description is described by its own instructions."""
    agent: Any = spec.agent
    is_wrapper = isinstance(agent, type) and issubclass(agent, PydanticAIAgent)
    if not (is_wrapper and spec.instruction == NO_DESCRIPTION):
        return spec.fixed_instructions
    from orchestrator._model.pydantic_ai_internals import literal_instructions  # slow to import

    return inspect.cleandoc(next(literal_instructions(agent.wrapped), NO_DESCRIPTION))


def _sub_agent(sub_agent: SubAgentSpec, notation: Notation) -> list[str]:
    default = sub_agent.spec.returns
    if not sub_agent.takes_free_text:
        heading = f"{sub_agent.name} (only through its typed calls)"
    else:
        heading = sub_agent.name + (f" -> {notation.shape(default.json)}" if default else "")
    # The rest of a docstring is for the sub-agent's own model.
    entries = [tool_docs.entry(heading, _description(sub_agent.spec).partition("\n\n")[0])]
    for name, contract in sub_agent.contracts.items():
        returns = contract.returns or default
        call = notation.call(f"{sub_agent.name}.{name}", contract.inputs.json)
        result = f"outcome of {notation.shape(returns.json)}" if returns else "outcome"
        entries.append(tool_docs.entry(f"{call} -> {result}", contract.description))
    return entries


def _answering(config: Config, returns: Schema | None) -> str:
    if returns is None:
        lines = ["When you are done, reply with your answer as text."]
        if config.protocol == "text":
            lines.append("A reply with no code block is your answer.")
    elif config.protocol == "tools":
        lines = ["When you are done, call the tool `final_result` with your answer."]
    else:
        lines = ["When you are done, reply with your answer as JSON that fits this schema:"]
        lines.append(json.dumps(returns.json))
    if config.language:
        notation = Notation(config.language, config.dataframes)
        shape = f" It must be {notation.shape(returns.json)}." if returns else ""
        lines.append(
            "Or call `finish(value)` in your code, which answers with that value at once and "
            f"spares you from copying it out.{shape}"
        )
    return "\n".join(["# Answering", *lines])
