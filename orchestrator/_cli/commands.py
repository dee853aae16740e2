"""The commands, apart from those for stored runs. Each returns the command's exit status."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from enum import Enum
from functools import partial
from importlib import import_module
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any

import anyio

from orchestrator._api.chat_access import conversation_of
from orchestrator._api.front_ends import block_on, runtime_of
from orchestrator._api.orchestrator import Orchestrator
from orchestrator._cli.doctor import examine
from orchestrator._cli.loading import (
    load_agent,
    load_defined_agents,
    load_secrets,
    load_tool_hook,
    load_verifier,
    read_script,
)
from orchestrator._cli.options import TurnOptions
from orchestrator._cli.progress import row
from orchestrator._cli.questions import has_terminal, read_line
from orchestrator._cli.report import CANCELLED, MISUSE, OK, PAUSED, print_outcome
from orchestrator._cli.turns import Turns, given, quietly
from orchestrator._display.text import write
from orchestrator._limits.request_slots import EVERY_OTHER_MODEL
from orchestrator._records.errors import ConfigError, OrchestratorError
from orchestrator._records.events import Ended, Event
from orchestrator._records.outcome import Outcome
from orchestrator._records.text import as_exact_json
from orchestrator._spec.declarations.agent import Agent
from orchestrator._spec.declarations.budget import RateLimit
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.reading.agent_spec import check_queue
from sandbox import SnippetError


class Script(Agent):
    """Has no tools and no sub-agents."""


def perform(module: str, name: str, options: dict[str, Any]) -> int:
    """Run a module's command, with those of its options that were given."""
    plain = {k: v.value if isinstance(v, Enum) else v for k, v in given(**options).items()}
    try:
        command = partial(getattr(import_module(module), name), **plain)  # it may need an extra
        return (anyio.run(command) if iscoroutinefunction(command) else command()) or OK
    except OrchestratorError as error:
        write(f"error: {error}", sys.stderr)
        return MISUSE


def run(agent: str, task: str, json: bool, **options: Any) -> int:
    with closing(Turns(agent, TurnOptions(**options))) as turns:
        outcome = turns.run_once(turns.orc.execute, load_agent(agent), task)
    return _report(outcome, turns, json=json)


def evaluate(script: Path, json: bool, agent: str = "", check: bool = False, **options: Any) -> int:
    code, language = read_script(script)
    subject = load_agent(agent) if agent else Script
    with closing(Turns(agent, TurnOptions(**options))) as turns:
        if check:
            work = partial(turns.orc.check, subject, code, language=language, **turns.settings)
            return _print_errors(script, quietly(turns.orc, work), json=json)
        outcome = turns.run_once(partial(turns.orc.eval, language=language), subject, code)
    return _report(outcome, turns, json=json, with_output=True)


def _report(outcome: Outcome, turns: Turns, **form: bool) -> int:
    is_saved = turns.data.save(outcome)
    status = print_outcome(outcome, patch=turns.data.patch(outcome), **form)
    return status if is_saved else MISUSE


def _print_errors(script: Path, errors: list[SnippetError], *, json: bool) -> int:
    if json:
        write(as_exact_json({"ok": not errors, "errors": list(map(asdict, errors))}), sys.stdout)
    for error in () if json else errors:
        place = f"{script}:{error.line}" if error.line else script
        write(f"{place}: {error.message}", sys.stdout)
    return CANCELLED if errors else OK


def chat(agent: str, resume: str | None = None, **options: Any) -> int:
    is_stored = "store" in options
    if resume is not None and not is_stored:
        raise ConfigError("--resume needs the --store that holds the conversation")
    with closing(Turns(agent, TurnOptions(**options), streams=True)) as turns:
        orc = turns.orc
        begin = orc.start if resume is None else partial(orc.resume, id=resume)
        conversation = quietly(orc, partial(begin, load_agent(agent), **turns.settings))
        if is_stored:
            write(f"To resume later, add: --resume {conversation.id}", sys.stderr)

        def take(turn: Callable[[], Outcome | None]) -> None:
            try:
                if (outcome := turn()) is not None:
                    print_outcome(outcome)
                    turns.data.save(outcome)
            except KeyboardInterrupt:
                write("" if conversation.pending else "\n(cancelled)", sys.stderr)
            if conversation.pending and has_terminal():
                write("\n(Still paused. A new message denies what is pending.)", sys.stderr)

        take(partial(turns.offer_to_resume, conversation))
        cue = "> " if sys.stdin.isatty() else ""
        # A pipe's next line was written with no sight of the request, and must not deny it.
        while has_terminal() or not conversation.pending:
            if (line := block_on(orc, partial(read_line, cue))) is None:
                break
            if line.strip():
                take(partial(turns.send, conversation, line))
        turns.explain_pause(pending := conversation.pending)
    return PAUSED if pending else OK


def prompt(agent: str, *, json: bool, **settings: Any) -> int:
    with closing(Orchestrator(Config(**settings))) as orc:
        conversation = conversation_of(quietly(orc, partial(orc.start, load_agent(agent))))
        if not conversation.spec.uses_model:
            raise ConfigError(
                f"{conversation.spec.name} has a `handle`, so no model is told anything"
            )
        prompt = block_on(orc, conversation.prompt)
    tools = [
        {"name": t.name, "description": t.description, "parameters": t.parameters_json_schema}
        for t in prompt.parameters.tool_defs.values()
    ]
    told = {"instructions": prompt.instructions, "tools": tools}
    write(as_exact_json(told) if json else prompt.instructions, sys.stdout)
    return OK


def mcp(
    agent: str,
    *,
    http: bool,
    max_evals: int | None = None,
    isolation: str | None = None,
    **network: Any,
) -> int:
    from orchestrator._mcp.server import serve_http, serve_stdio  # needs the extra

    limit = None if max_evals is None else RateLimit(max_evals=max_evals)
    shared: dict[str, Any] = {"rate_limit": limit, "config": Config(**given(isolation=isolation))}
    if "allow_host" in network:
        network["allowed_hosts"] = network.pop("allow_host")
    if "verifier" in network:
        network["verifier"] = load_verifier(network["verifier"])
    # A token alone may have come from the environment, and so does not ask for HTTP.
    if http or network.keys() - {"token"}:
        anyio.run(partial(serve_http, load_agent(agent), **shared, **network))
    else:
        anyio.run(partial(serve_stdio, load_agent(agent), **shared))
    return OK


def worker(
    file: Path,
    *,
    queue: str,
    slots: int,
    heartbeat: float,
    quiet: bool,
    max_idle_memory: int,
    max_concurrent_requests: Sequence[str] = (),
    model: str | None = None,
    isolation: str | None = None,
    **servers: Any,
) -> int:
    from orchestrator._temporal.worker.hosted_agent import AgentRegistry  # needs the extra
    from orchestrator._temporal.worker.serve import serve

    check_queue(queue, "--queue")
    bounds = _request_bounds(max_concurrent_requests)
    defaults = Config(**given(model=model, isolation=isolation))
    registry = AgentRegistry(load_defined_agents(file), defaults)

    def on_event(event: Event) -> None:
        if isinstance(event, Ended) and not event.node.parent and not quiet:
            write(row(event.node, 0).plain, sys.stderr)

    orc = Orchestrator(
        on_event=on_event,
        max_concurrent_requests=bounds,
        max_idle_memory=max_idle_memory * 2**20,
        around_tool_call=load_tool_hook(file),
        secrets=load_secrets(file),
        **servers,
    )
    start = partial(serve, runtime_of(orc), registry, queue=queue, slots=slots, heartbeat=heartbeat)
    anyio.run(partial(start, say=partial(write, stream=sys.stderr)))
    return OK


def doctor() -> int:
    findings = list(examine())
    for finding in findings:
        write(str(finding), sys.stdout)
    return OK if all(finding.sound for finding in findings) else CANCELLED


def _request_bounds(values: Sequence[str]) -> dict[str, int]:
    """Read the values of --max-concurrent-requests. A number alone is for every other model."""
    bounds = {}
    for value in values:
        model, equals, number = value.rpartition("=")
        if not number.isdecimal() or not int(number) or (equals and not model):
            raise ConfigError(
                "--max-concurrent-requests takes a number from 1 up, or MODEL=NUMBER such as "
                f"openai:gpt-5.4=8, not {value!r}"
            )
        if (key := model or EVERY_OTHER_MODEL) in bounds:
            raise ConfigError(f"--max-concurrent-requests has two bounds for {key!r}")
        bounds[key] = int(number)
    return bounds
