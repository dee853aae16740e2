"""The command's arguments. The work is in `commands` and `runs`, which load only when one runs."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

from orchestrator._cli.options import STORE, TEMPORAL, Isolation, TurnOptions

app = typer.Typer(
    help="Run agents that orchestrate other agents from a sandbox.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

runs = typer.Typer(help="Read and delete the runs in a store.", no_args_is_help=True)
app.add_typer(runs, name="runs")

Reference = Annotated[str, Argument(metavar="FILE:Agent")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
WithLabels = Annotated[
    list[str] | None,
    Option("--label", metavar="NAME=VALUE", help="Only the runs that have this label."),
]
NeededStore = Annotated[str, STORE]
_TURN_OPTIONS = [
    inspect.Parameter(
        each.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if each.default is MISSING else each.default,
        annotation=each.type,
    )
    for each in fields(TurnOptions)
]


def _command(
    group: typer.Typer, name: str, shared: Sequence[inspect.Parameter] = ()
) -> Callable[[Callable[..., None]], None]:
    """Declare a command that has the `shared` options too. Its body is its namesake in a module."""
    module = "orchestrator._cli.runs" if group is runs else "orchestrator._cli.commands"

    def declare(declared: Callable[..., None]) -> None:
        @functools.wraps(declared)
        def command(**options: Any) -> None:
            from orchestrator._cli.commands import perform

            raise typer.Exit(perform(module, declared.__name__, options))

        own = inspect.signature(declared).parameters.values()
        vars(command)["__signature__"] = inspect.Signature([*own, *shared])
        group.command(name)(command)

    return declare


@_command(app, "run", _TURN_OPTIONS)
def run(agent: Reference, task: str, json: Json = False) -> None:
    """Give an agent a task."""


@_command(app, "eval", _TURN_OPTIONS)
def evaluate(
    script: Annotated[Path, Argument(help="A .lua or .py file.")],
    agent: Annotated[
        str | None, Option(metavar="FILE:Agent", help="Whose tools and sub-agents it gets.")
    ] = None,
    json: Json = False,
    check: Annotated[
        bool, Option("--check", help="List its sure mistakes, and do not run it.")
    ] = False,
) -> None:
    """Run a script in the sandbox."""


@_command(app, "chat", [each for each in _TURN_OPTIONS if each.name not in ("trace", "diff")])
def chat(
    agent: Reference,
    resume: Annotated[
        str | None, Option(metavar="ID", help="Resume this conversation from the store.")
    ] = None,
) -> None:
    """Talk to an agent, a line at a time. Ctrl-C cancels a turn, and Ctrl-D ends the chat."""


@_command(runs, "list")
def list_runs(
    store: NeededStore,
    limit: Annotated[int, Option(min=1, max=10_000, help="How many to list.")] = 20,
    json: Annotated[bool, Option("--json", help="Print them as a JSON list.")] = False,
    labels: WithLabels = None,
    state: Annotated[
        str | None,
        Option(metavar="NAME", help="Only the runs in this state, such as paused."),
    ] = None,
) -> None:
    """List the latest runs."""


@_command(runs, "show")
def show_run(
    id: str,
    store: NeededStore,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write the trace to this page instead.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print it as JSON, with its messages.")] = False,
) -> None:
    """Print a run's trace."""


@_command(runs, "delete")
def delete_run(id: str, store: NeededStore) -> None:
    """Erase a run, with all that belongs to it."""


@_command(runs, "prune")
def prune_runs(
    store: NeededStore,
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 30d, 12h, 5m or 0s.")],
    labels: WithLabels = None,
) -> None:
    """Erase the runs that nobody has used for some time."""


@_command(app, "worker")
def worker(
    file: Annotated[Path, Argument(help="The Python file that defines the agents.")],
    temporal: Annotated[str, TEMPORAL],
    queue: Annotated[str, Option(metavar="NAME", help="The queue to serve.")],
    store: NeededStore,
    slots: Annotated[
        int, Option(min=1, help="It takes no new call while it works on this many.")
    ] = 100,
    model: Annotated[str | None, Option(help="A model, for agents that have none.")] = None,
    quiet: Annotated[bool, Option("--quiet", help="Print no line for each call.")] = False,
    max_concurrent_requests: Annotated[
        list[str] | None,
        Option(
            metavar="[MODEL=]N", help="Model requests in flight at once. Repeat it for each model."
        ),
    ] = None,
    max_idle_memory: Annotated[
        int, Option(min=0, metavar="MB", help="What idle and paused sandboxes may hold.")
    ] = 1024,
    heartbeat: Annotated[
        float,
        Option(
            min=0.1,
            max=3600,
            metavar="SECONDS",
            help="How often each call tells Temporal that it is alive.",
        ),
    ] = 5,
    isolation: Isolation = None,
) -> None:
    """Run a file's agents for callers on other machines."""


@_command(app, "prompt")
def prompt(agent: Reference, json: Json = False, isolation: Isolation = None) -> None:
    """Print an agent's instructions as its model gets them. --json adds its native tools."""


@_command(app, "mcp")
def mcp(
    agent: Reference,
    http: Annotated[bool, Option("--http", help="Serve Streamable HTTP, not stdio.")] = False,
    host: Annotated[str | None, Option(help="For HTTP. [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, Option(help="For HTTP. [default: 8000]")] = None,
    token: Annotated[
        str | None, Option(envvar="ORCHESTRATOR_MCP_TOKEN", help="A bearer token to require.")
    ] = None,
    verifier: Annotated[
        str | None, Option(metavar="FILE:name", help="An MCP TokenVerifier to ask instead.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="Another name by which clients reach this server.")
    ] = None,
    max_evals: Annotated[int | None, Option(help="Snippets a minute, for each identity.")] = None,
    issuer: Annotated[
        str | None, Option(metavar="URL", help="Where clients sign in, for a verifier.")
    ] = None,
    public_url: Annotated[
        str | None, Option(metavar="URL", help="The URL of /mcp as clients see it.")
    ] = None,
    session_idle_timeout: Annotated[
        float | None, Option(help="Seconds until an idle session expires. [default: 1800]")
    ] = None,
    max_sessions: Annotated[
        int | None, Option(help="Sessions that may be open at once. [default: 1000]")
    ] = None,
    max_sessions_per_identity: Annotated[
        int | None, Option(help="The same, for each identity. [default: 100]")
    ] = None,
    isolation: Isolation = None,
) -> None:
    """Serve an agent's tools over MCP, for the client's model to write code against."""


@_command(app, "doctor")
def doctor() -> None:
    """Try the sandbox's confinement on this machine, and report what is in force."""


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
    app(prog_name="orchestrator")
