"""The command's arguments. The work is in `commands`, which is loaded only when one is run."""

import functools
import sys
from collections.abc import Callable
from enum import StrEnum
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, cast

import typer

app = typer.Typer(
    help="Run agents that orchestrate other agents from a sandbox.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class _Isolation(StrEnum):
    kernel = "kernel"
    process = "process"


Reference = Annotated[str, typer.Argument(metavar="FILE:Agent")]
Model = Annotated[str | None, typer.Option(help="A model, as provider:name.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Timeout = Annotated[
    float | None, typer.Option(help="Seconds for a snippet and all that it starts.")
]
Timezone = Annotated[
    str | None, typer.Option(metavar="NAME", help="A time zone, such as Asia/Tokyo. [default: UTC]")
]
Isolation = Annotated[
    _Isolation | None,
    typer.Option(help="process runs code unconfined, as macOS has to. [default: kernel]"),
]
Trace = Annotated[Path | None, typer.Option(help="Write the trace to this .html or .json file.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=FILE", help="Set a variable from a .json or text file."),
]
Files = Annotated[
    list[Path] | None,
    typer.Option("--file", metavar="PATH", help="Copy a file or a folder to the working folder."),
]
Mounts = Annotated[
    list[Path] | None,
    typer.Option("--mount", metavar="PATH", help="Let it read a folder where that is."),
]
WritableMounts = Annotated[
    list[Path] | None,
    typer.Option("--mount-writable", metavar="PATH", help="Let it change a copy of a folder."),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Hide these files of the mounts, as .gitignore would."),
]
Diff = Annotated[
    bool, typer.Option("--diff", help="Print the writable mount's changes, as a patch for git.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Save the files and images that it makes.")
]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="NAME=VALUE", help="A label for the run and its spans."),
]
WithLabels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="NAME=VALUE", help="Only the runs that have this label."),
]
MaxCost = Annotated[
    float | None, typer.Option(min=0, metavar="DOLLARS", help="The most that it may spend in all.")
]
MaxTokens = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="The most tokens that it may use in all.")
]
_STORE = typer.Option(
    metavar="URL", envvar="ORCHESTRATOR_STORE", help="A SQLite or PostgreSQL database."
)
_TEMPORAL = typer.Option(metavar="HOST:PORT", help="Temporal, for agents that have a queue.")
Store = Annotated[str | None, _STORE]
NeededStore = Annotated[str, _STORE]
Temporal = Annotated[str | None, _TEMPORAL]
NeededTemporal = Annotated[str, _TEMPORAL]

runs = typer.Typer(help="Read and delete the runs in a store.", no_args_is_help=True)
app.add_typer(runs, name="runs")


def _in_commands(declared: Callable[..., None]) -> Callable[..., None]:
    """Give a command's declaration a body, which is the function of its name in `commands`."""

    @functools.wraps(declared)
    def command(**options: Any) -> None:
        from orchestrator._cli.commands import perform

        raise typer.Exit(perform(declared.__name__, options))

    return command


@app.command()
@_in_commands
def run(
    agent: Reference,
    task: str,
    model: Model = None,
    timeout: Timeout = None,
    json: Json = False,
    trace: Trace = None,
    quiet: Quiet = False,
    store: Store = None,
    temporal: Temporal = None,
    inputs: Inputs = None,
    files: Files = None,
    mounts: Mounts = None,
    writable_mounts: WritableMounts = None,
    exclude: Exclude = None,
    out: Out = None,
    diff: Diff = False,
    timezone: Timezone = None,
    labels: Labels = None,
    max_cost: MaxCost = None,
    max_tokens: MaxTokens = None,
    isolation: Isolation = None,
) -> None:
    """Give an agent a task."""


@app.command("eval")
@_in_commands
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
    store: Store = None,
    temporal: Temporal = None,
    inputs: Inputs = None,
    files: Files = None,
    mounts: Mounts = None,
    writable_mounts: WritableMounts = None,
    exclude: Exclude = None,
    out: Out = None,
    diff: Diff = False,
    timezone: Timezone = None,
    check: Annotated[
        bool, typer.Option("--check", help="List its sure mistakes, and do not run it.")
    ] = False,
    labels: Labels = None,
    max_cost: MaxCost = None,
    max_tokens: MaxTokens = None,
    isolation: Isolation = None,
) -> None:
    """Run a script in the sandbox."""


@app.command()
@_in_commands
def chat(
    agent: Reference,
    model: Model = None,
    timeout: Timeout = None,
    quiet: Quiet = False,
    store: Store = None,
    temporal: Temporal = None,
    resume: Annotated[
        str | None, typer.Option(metavar="ID", help="Resume this conversation from the store.")
    ] = None,
    inputs: Inputs = None,
    files: Files = None,
    mounts: Mounts = None,
    writable_mounts: WritableMounts = None,
    exclude: Exclude = None,
    out: Out = None,
    timezone: Timezone = None,
    labels: Labels = None,
    max_cost: MaxCost = None,
    max_tokens: MaxTokens = None,
    isolation: Isolation = None,
) -> None:
    """Talk to an agent, a line at a time. Ctrl-C cancels a turn, and Ctrl-D ends the chat."""


@runs.command("list")
@_in_commands
def list_runs(
    store: NeededStore,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many to list.")] = 20,
    json: Annotated[bool, typer.Option("--json", help="Print them as a JSON list.")] = False,
    labels: WithLabels = None,
    state: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only the runs in this state, such as paused."),
    ] = None,
) -> None:
    """List the latest runs."""


@runs.command("show")
@_in_commands
def show_run(
    id: str,
    store: NeededStore,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the trace to this page instead.")
    ] = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print it as JSON, with its messages.")
    ] = False,
) -> None:
    """Print a run's trace."""


@runs.command("delete")
@_in_commands
def delete_run(id: str, store: NeededStore) -> None:
    """Erase a run, with all that belongs to it."""


@runs.command("prune")
@_in_commands
def prune_runs(
    store: NeededStore,
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 30d, 12h, 5m or 0s.")],
    labels: WithLabels = None,
) -> None:
    """Erase the runs that nobody has used for some time."""


@app.command()
@_in_commands
def worker(
    file: Annotated[Path, typer.Argument(help="The Python file that defines the agents.")],
    temporal: NeededTemporal,
    queue: Annotated[str, typer.Option(metavar="NAME", help="The queue to serve.")],
    store: NeededStore,
    slots: Annotated[
        int, typer.Option(min=1, help="It takes no new call while it works on this many.")
    ] = 100,
    model: Annotated[str | None, typer.Option(help="A model, for agents that have none.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print no line for each call.")] = False,
    max_concurrent_requests: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[MODEL=]N", help="Model requests in flight at once. Repeat it for each model."
        ),
    ] = None,
    max_idle_memory: Annotated[
        int, typer.Option(min=0, metavar="MB", help="What idle and paused sandboxes may hold.")
    ] = 1024,
    heartbeat: Annotated[
        float,
        typer.Option(
            min=0.1,
            max=3600,
            metavar="SECONDS",
            help="How often each call tells Temporal that it is alive.",
        ),
    ] = 5,
    isolation: Isolation = None,
) -> None:
    """Run a file's agents for callers on other machines."""


@app.command()
@_in_commands
def prompt(agent: Reference, json: Json = False, isolation: Isolation = None) -> None:
    """Print an agent's instructions as its model gets them. --json adds its native tools."""


@app.command()
@_in_commands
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
    issuer: Annotated[
        str | None, typer.Option(metavar="URL", help="Where clients sign in, for a verifier.")
    ] = None,
    public_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The URL of /mcp as clients see it.")
    ] = None,
    session_idle_timeout: Annotated[
        float | None, typer.Option(help="Seconds until an idle session expires. [default: 1800]")
    ] = None,
    max_sessions: Annotated[
        int | None, typer.Option(help="Sessions that may be open at once. [default: 1000]")
    ] = None,
    max_sessions_per_identity: Annotated[
        int | None, typer.Option(help="The same, for each identity. [default: 100]")
    ] = None,
    isolation: Isolation = None,
) -> None:
    """Serve an agent's tools over MCP, for the client's model to write code against."""


@app.command()
@_in_commands
def doctor() -> None:
    """Try the sandbox's confinement on this machine, and report what is in force."""


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
    app(prog_name="orchestrator")
