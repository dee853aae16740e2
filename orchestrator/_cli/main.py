import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from orchestrator._cli.loading import load_agent, read_script
from orchestrator._cli.terminal import write
from orchestrator._definitions.agent import Agent
from orchestrator._definitions.config import Config
from orchestrator._definitions.errors import OrchestratorError, OutcomeError
from orchestrator._definitions.outcome import Cancel, Outcome
from orchestrator._definitions.text import as_json, as_text
from orchestrator._runtime.orchestrator import Orchestrator, blocking
from sandbox._wire.values import plain

OK, CANCELLED, MISUSE = 0, 1, 2

app = typer.Typer(
    help="Run agents that orchestrate other agents from a sandbox.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str | None, typer.Option(help="A model, as provider:name.")]
Json = Annotated[bool, typer.Option("--json", help="Print one object: ok, and value or reason.")]
Timeout = Annotated[
    float | None, typer.Option(help="Seconds for a snippet and all that it starts.")
]


class Script(Agent):
    """Has no tools and no sub-agents."""


@app.command()
def run(
    agent: Annotated[str, typer.Argument(metavar="FILE:Agent")],
    task: str,
    model: Model = None,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """Give an agent a task."""
    with _running():
        orchestrator = Orchestrator(Config(**_given(model=model)))
        settings = _given(model=model, sandbox_timeout=timeout)
        work = partial(orchestrator.execute, load_agent(agent), task, **settings)
        outcome = _outcome_of(orchestrator, work)
    _finish(outcome, json, show_output=False)


@app.command("eval")
def evaluate(
    script: Annotated[Path, typer.Argument(help="A .lua or .py file.")],
    agent: Annotated[
        str | None, typer.Option(metavar="FILE:Agent", help="Whose tools and sub-agents it gets.")
    ] = None,
    model: Model = None,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """Run a script in the sandbox."""
    with _running():
        code, language = read_script(script)
        orchestrator = Orchestrator(Config(**_given(model=model)))
        settings = _given(language=language, sandbox_timeout=timeout)
        work = partial(orchestrator.eval, load_agent(agent) if agent else Script, code, **settings)
        outcome = _outcome_of(orchestrator, work)
    _finish(outcome, json, show_output=True)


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
def _running() -> Iterator[None]:
    """Keep standard output for the result, and a user's mistake to one message."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except OrchestratorError as error:
        write(f"error: {error}", sys.stderr)
        raise typer.Exit(MISUSE) from None


def _outcome_of(orchestrator: Orchestrator, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
    try:
        return blocking(orchestrator, work)
    except OutcomeError as error:
        return Cancel(error.reason)


def _finish(outcome: Outcome, json: bool, *, show_output: bool) -> NoReturn:
    result = {"value": outcome.value} if outcome.ok else {"reason": outcome.reason.as_dict()}
    result = plain(result, or_repr=True, outer_levels=2)
    if json:
        extras = {"output": outcome.output, "usage": plain(outcome.usage)}
        write(as_json({"ok": outcome.ok, **result, **extras}), sys.stdout)
    else:
        write(outcome.output if show_output else "", sys.stdout)
        if not outcome.ok:
            write(str(outcome.reason), sys.stderr)
        elif outcome.value is not None:
            write(as_text(result["value"]), sys.stdout)
    raise typer.Exit(OK if outcome.ok else CANCELLED)
