"""Loads the scripts, agents and token verifiers that are named on the command line."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.agent import Agent, AgentLike
from orchestrator._spec.reading.pydantic_ai_agents import as_agent, is_pydantic_ai_agent
from orchestrator._spec.reading.reader import class_of
from sandbox.embedding import MAX_CODE_SIZE

_LANGUAGES: dict[str, Literal["lua", "python"]] = {".lua": "lua", ".py": "python"}


def read_script(path: Path) -> tuple[str, Literal["lua", "python"]]:
    if path.suffix.lower() not in _LANGUAGES:
        raise ConfigError(f"cannot tell the language of {path}: its name must end in .lua or .py")
    try:
        with path.open(encoding="utf-8-sig") as file:
            code = file.read(MAX_CODE_SIZE + 1)  # enough for the sandbox to refuse a longer one
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not in the UTF-8 encoding: save it as UTF-8") from None
    if "\0" in code:
        raise ConfigError(f"{path} holds NUL bytes, as UTF-16 does: save it as UTF-8")
    return code, _LANGUAGES[path.suffix.lower()]


def load_agent(reference: str) -> AgentLike:
    """Find `FILE:Agent`. The file is the host's own code, and runs unconfined."""
    agent: AgentLike = _find(reference, "agent", _is_agent)
    return agent


def load_defined_agents(path: Path) -> list[AgentLike]:
    """Return the agents at a file's top level, except for the classes that it only imports."""
    module = _import(path)
    agents = [
        value
        for value in vars(module).values()
        if _is_agent(value) and (not isinstance(value, type) or value.__module__ == module.__name__)
    ]
    # A pydantic-ai agent that one of the file's own agents wraps may well have the same name.
    taken = {None, "", *(class_of(agent).__name__ for agent in agents)}
    wrapped = {id(value): value for value in vars(module).values() if is_pydantic_ai_agent(value)}
    agents += [as_agent(value) for value in wrapped.values() if value.name not in taken]
    if not agents:
        raise ConfigError(
            f"{path} defines no agent. Importing one is not enough: subclass it there, under the "
            "same name."
        )
    return agents


def load_tool_hook(path: Path) -> Any:
    return getattr(_import(path), "around_tool_call", None)


def load_secrets(path: Path) -> Any:
    found = getattr(_import(path), "secrets", ())
    return () if inspect.ismodule(found) else found


def load_verifier(reference: str) -> Any:
    verifier = _find(reference, "verifier", lambda value: hasattr(value, "verify_token"))
    return verifier() if isinstance(verifier, type) else verifier


def _find(reference: str, what: str, fits: Callable[[object], bool]) -> Any:
    file, _, name = reference.rpartition(":")
    if not file:
        raise ConfigError(f"name the {what} as FILE:{what.title()}, such as {reference}:Name")
    found = {key: value for key, value in vars(_import(Path(file))).items() if fits(value)}
    if name not in found:
        raise ConfigError(f"{file} has no {what} '{name}'. It has: {', '.join(found) or 'none'}.")
    return found[name]


def _is_agent(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return issubclass(kind, Agent) and kind is not Agent


def _import(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"there is no file {path}")
    path = path.resolve()
    name_if_taken = f"{path.stem}_agents"
    for name in (path.stem, name_if_taken):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
    name = name_if_taken if path.stem in sys.modules else path.stem
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # As Python does for a script, let the file import the modules beside it.
    sys.path.insert(0, str(path.parent))
    try:
        with redirect_stdout(sys.stderr):
            loader.exec_module(module)
    except Exception as error:
        stack = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in stack if frame.filename == str(path)]
        where = f"{path.name}{lines[-1] if lines else ''}"
        raise ConfigError(f"{where}: {type(error).__name__}: {error}") from None
    return module
