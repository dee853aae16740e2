"""The options on a magic's line, and those that `%config` sets for the whole notebook."""

import argparse
import importlib.util
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import traitlets
from traitlets.config import Configurable

from orchestrator._api.new_files import name_of
from orchestrator._records.errors import ConfigError
from orchestrator._spec.settings import did_you_mean
from sandbox import Mount
from sandbox.embedding import check_timezone

T = TypeVar("T")

_MOST_MEGABYTES = 2**30


class OrchestratorMagics(Configurable):
    """Options for every cell, as in `%config OrchestratorMagics.dataframes = True`."""

    dataframes = traitlets.Bool(False, help="Gives each Python cell --dataframes.").tag(config=True)
    imports = traitlets.List(
        traitlets.Unicode(), help="Gives each Python cell --import for these modules."
    ).tag(config=True)
    timeout = traitlets.Float(None, allow_none=True, help="The default of --timeout.").tag(
        config=True
    )
    sandbox_memory = traitlets.Int(
        None, allow_none=True, help="The default of --sandbox-memory."
    ).tag(config=True)
    model = traitlets.Unicode(None, allow_none=True, help="The default of --model.").tag(
        config=True
    )
    out = traitlets.Unicode("sandbox-files", help="The default of --out.").tag(config=True)
    timezone = traitlets.Unicode(None, allow_none=True, help="The default of --timezone.").tag(
        config=True
    )

    @traitlets.validate("imports", "timeout", "sandbox_memory", "out", "timezone")
    def _check(self, proposal: Any) -> Any:
        name, value = proposal["trait"].name, proposal["value"]
        read = {
            "imports": _modules,
            "timeout": _seconds,
            "sandbox_memory": _bytes,
            "out": _folder,
            "timezone": _zone,
        }
        try:
            for each in value if isinstance(value, list) else [] if value is None else [value]:
                read[name](str(each))
        except argparse.ArgumentTypeError as error:
            raise traitlets.TraitError(f"OrchestratorMagics.{name}: {error}") from None
        return value


@dataclass(frozen=True)
class Options:
    """One cell's options, with the notebook's filled in."""

    agent: str | None
    inputs: list[str]
    outputs: list[str]
    files: dict[str, Path | Mount] | None
    """This is `None` unless the cell asks for a working folder."""
    out: Path
    dataframes: bool
    imports: list[str]
    timeout: float | None
    sandbox_memory: int | None
    """In bytes."""
    model: str | None
    timezone: str | None
    reset: bool
    for_python_only: str | None
    """An option on the line that has no meaning in Lua, if there is one."""


def parse(magic: str, line: str, defaults: OrchestratorMagics) -> Options:
    """Read a magic's line, or raise a `ConfigError` of one line that names the option."""
    parser = _Parser(magic)
    given, unknown = parser.parse_known_args(list(map(_spelled_out, _words(magic, line))))
    if unknown:
        parser.refuse(unknown[0])
    memory, files = defaults.sandbox_memory, _by_name([*given.files, *given.mounts])
    imports = [name for each in defaults.imports for name in each.split(",")]
    python_only = "--dataframes" if given.dataframes else "--import" if given.imports else None
    return Options(
        agent=given.agent,
        inputs=list(dict.fromkeys(given.inputs)),
        outputs=list(dict.fromkeys(given.outputs)),
        files=files if files or given.out else None,
        out=given.out or Path(defaults.out).expanduser(),
        dataframes=given.dataframes or defaults.dataframes,
        imports=[*imports, *given.imports],
        timeout=given.timeout or defaults.timeout,
        sandbox_memory=given.sandbox_memory or (memory and memory * 2**20),
        model=given.model or defaults.model,
        timezone=given.timezone or defaults.timezone,
        reset=given.reset,
        for_python_only=python_only,
    )


class _Parser(argparse.ArgumentParser):
    def __init__(self, magic: str) -> None:
        super().__init__(f"%%{magic}", add_help=False)
        self.add_argument("agent" if magic == "agent" else "--agent", metavar="Name")
        self._add_list("-i", "inputs", _names)
        self._add_list("-o", "outputs", _names)
        self._add_list("--file", "files", _files)
        self._add_list("--mount", "mounts", _mounts)
        self._add_list("--import", "imports", _modules)
        self.add_argument("--out", type=_folder)
        self.add_argument("--dataframes", action="store_true")
        self.add_argument("--timeout", type=_seconds)
        self.add_argument("--sandbox-memory", type=_bytes)
        self.add_argument("--model")
        self.add_argument("--timezone", type=_zone)
        self.add_argument("--reset", action="store_true")

    def _add_list(self, option: str, name: str, read: Callable[[str], list[T]]) -> None:
        self.add_argument(option, dest=name, action="extend", type=read, default=[])

    def error(self, message: str) -> NoReturn:
        if message.startswith("the following arguments are required"):
            raise ConfigError(f"{self.prog} needs the name of an agent, as in {self.prog} Analyst")
        raise ConfigError(message.removeprefix("argument "))

    def refuse(self, word: str) -> NoReturn:
        known = list(self._option_string_actions)
        if word.startswith("-"):
            option = word.partition("=")[0]
            advice = did_you_mean(option, known) or f" Its options are {', '.join(known)}."
            if option.startswith(("--outp", "--in")):
                advice = " To copy variables in and out, use -i and -o."
            raise ConfigError(f"{self.prog} has no option {option}.{advice}")
        raise ConfigError(
            f"{self.prog} does not expect {word!r}. Join several names with commas, as in -i a,b, "
            "and start the cell's text on the next line."
        )


def _words(magic: str, line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    try:
        while (word := lexer.get_token()) is not None:
            words.append(word)
    except ValueError as error:
        unfinished = lexer.token if "=" in lexer.token else ""
        candidates = (each for each in (unfinished, *words[-1:]) if each.startswith("-"))
        place = next(candidates, f"%%{magic}").partition("=")[0]
        problem = "a quote is not closed" if "quot" in str(error) else "the line ends with a \\"
        raise ConfigError(f"{place}: {problem}") from None
    return words


def _spelled_out(word: str) -> str:
    """Read a short form such as `--t` as `--timeout`, although `--timezone` begins with it too."""
    option, equals, value = word.partition("=")
    return f"--timeout{equals}{value}" if option in ("--t", "--ti", "--tim", "--time") else word


def _names(text: str) -> list[str]:
    names = text.split(",")
    if not all(name.isidentifier() for name in names):
        raise argparse.ArgumentTypeError(f"{text!r} is not a variable's name")
    return names


def _modules(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise argparse.ArgumentTypeError(f"{name!r} is not a module's name")
        package = name.partition(".")[0]
        if package not in sys.modules and not importlib.util.find_spec(package):
            raise argparse.ArgumentTypeError(f"{package!r} is not installed")
    return names


def _seconds(text: str) -> float:
    try:
        if (seconds := float(text)) > 0:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a number of seconds greater than 0, not {text!r}")


def _zone(text: str) -> str:
    try:
        return check_timezone(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _bytes(text: str) -> int:
    if not (text.isdecimal() and len(text) < 20 and 0 < int(text) < _MOST_MEGABYTES):
        raise argparse.ArgumentTypeError(f"give a number of megabytes, such as 1024, not {text!r}")
    return int(text) * 2**20


def _path(text: str) -> tuple[Path, bool]:
    """Return a path, and whether anything is there."""
    try:
        if not text:
            raise ValueError("it is empty")
        path = Path(text).expanduser()
        return path, path.exists()
    except (OSError, RuntimeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be used as a path: {error}") from None


def _files(text: str) -> list[tuple[Path, Path]]:
    path, exists = _path(text)
    if not exists:
        raise argparse.ArgumentTypeError(f"there is no file or folder {text!r}")
    return [(path, path)]


def _mounts(text: str) -> list[tuple[Path, Mount]]:
    path, _ = _path(text)
    if not path.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {text!r}")
    return [(path, Mount(path))]


def _folder(text: str) -> Path:
    path, _ = _path(text)
    if not next(each for each in (path, *path.absolute().parents) if each.exists()).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} cannot be a folder, as a file is in the way")
    return path


def _by_name(given: list[tuple[Path, Path | Mount]]) -> dict[str, Path | Mount]:
    named: dict[str, Path | Mount] = {}
    for path, source in given:
        if named.setdefault(name := name_of(path), source) != source:
            first, second = option_for(named[name]), option_for(source)
            raise ConfigError(f"{first} and {second} would both be named {name!r}")
    return named


def option_for(source: Path | Mount) -> str:
    return f"--mount {source.path}" if isinstance(source, Mount) else f"--file {source}"
