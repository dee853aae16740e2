import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import anyio
import typer

from orchestrator._asking.terminal import read_line
from orchestrator._cli.loading import load_agent, load_verifier, read_script
from orchestrator._cli.report import (
    CANCELLED,
    MISUSE,
    OK,
    check_trace_path,
    print_outcome,
    save_trace,
)
from orchestrator._definitions.agent import Agent
from orchestrator._definitions.budget import RateLimit
from orchestrator._definitions.config import Config
from orchestrator._definitions.errors import ConfigError, OrchestratorError, OutcomeError
from orchestrator._definitions.outcome import Cancel, Outcome
from orchestrator._definitions.text import as_json
from orchestrator._display.text import write
from orchestrator._runtime.chat import conversation_of
from orchestrator._runtime.orchestrator import Orchestrator, block_on

app = typer.Typer(
    help="Run agents that orchestrate other agents from a sandbox.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Reference = Annotated[str, typer.Argument(metavar="FILE:Agent")]
Model = Annotated[str | None, typer.Option(help="A model, as provider:name.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Timeout = Annotated[
    float | None, typer.Option(help="Seconds for a snippet and all that it starts.")
]
Trace = Annotated[Path | None, typer.Option(help="Write the trace to this .html or .json file.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]


class Script(Agent):
    """Has no tools and no sub-agents."""


@app.command()
def run(
    agent: Reference,
    task: str,
    model: Model = None,
    timeout: Timeout = None,
    json: Json = False,
    trace: Trace = None,
    quiet: Quiet = False,
) -> None:
    """Give an agent a task."""
    settings = _given(model=model, sandbox_timeout=timeout)
    with _orchestrator(model, trace, quiet) as orc:
        outcome = _outcome(orc, partial(orc.execute, load_agent(agent), task, **settings))
    raise typer.Exit(print_outcome(outcome, json=json))


@app.command("eval")
def evaluate(
    script: Annotated[Path, typer.Argument(help="A .lua or .py file.")],
    agent: Annotated[
        str | None, typer.Option(metavar="FILE:Agent", help="Whose tools and sub-agents it gets.")
    ] = None,
    model: Model = None,
    timeout: Timeout = None,
    json: Json = False,
    trace: Trace = None,
    quiet: Quiet = False,
) -> None:
    """Run a script in the sandbox."""
    with _orchestrator(model, trace, quiet) as orc:
        code, language = read_script(script)
        settings = _given(language=language, sandbox_timeout=timeout)
        subject = load_agent(agent) if agent else Script
        outcome = _outcome(orc, partial(orc.eval, subject, code, **settings))
    raise typer.Exit(print_outcome(outcome, json=json, with_output=True))


@app.command()
def chat(
    agent: Reference, model: Model = None, timeout: Timeout = None, quiet: Quiet = False
) -> None:
    """Talk to an agent, a line at a time. Ctrl-C cancels a turn, and Ctrl-D ends the chat."""
    settings = _given(model=model, sandbox_timeout=timeout)
    with _orchestrator(model, None, quiet) as orc:
        conversation = block_on(orc, partial(orc.start, load_agent(agent), **settings))
        prompt = "> " if sys.stdin.isatty() else ""
        while (line := block_on(orc, partial(read_line, prompt))) is not None:
            try:
                if line.strip():
                    print_outcome(_outcome(orc, partial(conversation.call, line)))
            except KeyboardInterrupt:
                write("\n(cancelled)", sys.stderr)


@app.command()
def prompt(agent: Reference, json: Json = False) -> None:
    """Print an agent's instructions as its model gets them. --json adds its native tools."""
    with _orchestrator(None, None, quiet=True) as orc:
        conversation = conversation_of(block_on(orc, partial(orc.start, load_agent(agent))))
        if not conversation.plan.uses_model:
            raise ConfigError(
                f"{conversation.plan.name} has a `handle`, so no model is told anything"
            )
        briefing = block_on(orc, conversation.briefing)
    tools = [
        {"name": t.name, "description": t.description, "parameters": t.parameters_json_schema}
        for t in briefing.parameters.tool_defs.values()
    ]
    told = {"instructions": briefing.instructions, "tools": tools}
    write(as_json(told) if json else briefing.instructions, sys.stdout)


@app.command()
def mcp(
    agent: Reference,
    http: Annotated[bool, typer.Option("--http", help="Serve Streamable HTTP, not stdio.")] = False,
    host: Annotated[str | None, typer.Option(help="For HTTP. [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, typer.Option(help="For HTTP. [default: 8000]")] = None,
    token: Annotated[
        str | None, typer.Option(envvar="ORCHESTRATOR_MCP_TOKEN", help="A bearer token to require.")
    ] = None,
    verifier: Annotated[
        str | None, typer.Option(metavar="FILE:name", help="An MCP TokenVerifier to ask instead.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name by which clients reach this server.")
    ] = None,
    max_evals: Annotated[
        int | None, typer.Option(help="Snippets a minute, for each identity.")
    ] = None,
) -> None:
    """Serve an agent's tools over MCP, for the client's model to write code against."""
    with _mistakes_reported():
        from orchestrator._mcp.server import serve_http, serve_stdio

        serve: Callable[..., Any] = serve_stdio
        options = _given(rate_limit=None if max_evals is None else RateLimit(max_evals=max_evals))
        if http or host or port is not None or verifier:
            serve = serve_http
            options |= _given(host=host, port=port, token=token, allowed_hosts=allow_host)
            options |= _given(verifier=load_verifier(verifier) if verifier else None)
        anyio.run(partial(serve, load_agent(agent), **options))


@app.command()
def doctor() -> None:
    """Try the sandbox's confinement on this machine, and report what is in force."""
    from orchestrator._cli.doctor import examine

    findings = list(examine())
    for finding in findings:
        write(str(finding), sys.stdout)
    raise typer.Exit(OK if all(finding.sound for finding in findings) else CANCELLED)


def main() -> None:
    app(prog_name="orchestrator")


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


@contextmanager
def _mistakes_reported() -> Iterator[None]:
    try:
        yield
    except OrchestratorError as error:
        write(f"error: {error}", sys.stderr)
        raise typer.Exit(MISUSE) from None


@contextmanager
def _orchestrator(model: str | None, trace: Path | None, quiet: bool) -> Iterator[Orchestrator]:
    from orchestrator._cli.progress import Progress  # late, so that --help does not load rich

    progress = Progress(quiet=quiet)
    with _mistakes_reported():
        if trace:
            check_trace_path(trace)
        try:
            with closing(Orchestrator(Config(**_given(model=model)), on_event=progress)) as orc:
                yield orc
        finally:
            if trace and progress.root:  # also after Ctrl-C
                save_trace(progress.root, trace)


def _outcome(orc: Orchestrator, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
    try:
        with redirect_stdout(sys.stderr):  # standard output is for the result, not for tools
            return block_on(orc, work)
    except OutcomeError as error:
        return Cancel(error.reason)
