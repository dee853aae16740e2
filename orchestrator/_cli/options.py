"""The options that several commands share. This loads nothing slow, so that `--help` is quick."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option


class _Isolation(StrEnum):
    kernel = "kernel"
    process = "process"


Isolation = Annotated[
    _Isolation | None,
    Option(help="process runs code unconfined, as macOS has to. [default: kernel]"),
]
STORE = Option(metavar="URL", envvar="ORCHESTRATOR_STORE", help="A SQLite or PostgreSQL database.")
TEMPORAL = Option(metavar="HOST:PORT", help="Temporal, for agents that have a queue.")


@dataclass(frozen=True)
class TurnOptions:
    """The options of `run`, `eval` and `chat`. A chat has no `trace` and no `diff`."""

    model: Annotated[str | None, Option(help="A model, as provider:name.")] = None
    timeout: Annotated[
        float | None, Option(help="Seconds for a snippet and all that it starts.")
    ] = None
    trace: Annotated[Path | None, Option(help="Write the trace to this .html or .json file.")] = (
        None
    )
    quiet: Annotated[bool, Option("--quiet", help="Show no progress.")] = False
    store: Annotated[str | None, STORE] = None
    temporal: Annotated[str | None, TEMPORAL] = None
    inputs: Annotated[
        list[str],
        Option("--input", metavar="NAME=FILE", help="Set a variable from a .json or text file."),
    ] = field(default_factory=list)
    files: Annotated[
        list[Path],
        Option("--file", metavar="PATH", help="Copy a file or a folder to the working folder."),
    ] = field(default_factory=list)
    mounts: Annotated[
        list[Path], Option("--mount", metavar="PATH", help="Let it read a folder where that is.")
    ] = field(default_factory=list)
    writable_mounts: Annotated[
        list[Path],
        Option("--mount-writable", metavar="PATH", help="Let it change a copy of a folder."),
    ] = field(default_factory=list)
    exclude: Annotated[
        list[str],
        Option(metavar="PATTERN", help="Hide these files of the mounts, as .gitignore would."),
    ] = field(default_factory=list)
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="Save the files and images that it makes.")
    ] = None
    diff: Annotated[
        bool, Option("--diff", help="Print the writable mount's changes, as a patch for git.")
    ] = False
    timezone: Annotated[
        str | None, Option(metavar="NAME", help="A time zone, such as Asia/Tokyo. [default: UTC]")
    ] = None
    labels: Annotated[
        list[str],
        Option("--label", metavar="NAME=VALUE", help="A label for the run and its spans."),
    ] = field(default_factory=list)
    max_cost: Annotated[
        float | None, Option(min=0, metavar="DOLLARS", help="The most that it may spend in all.")
    ] = None
    max_tokens: Annotated[
        int | None, Option(min=0, metavar="N", help="The most tokens that it may use in all.")
    ] = None
    isolation: Isolation = None
