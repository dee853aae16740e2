"""Starts a fork server before there is a session that needs it."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from sandbox._host.base.errors import SandboxError
from sandbox._host.process.fork_servers import servers
from sandbox._host.process.guest_config import checked_config, with_folder
from sandbox._wire.forking import Isolation, Language


def preload(
    language: Language,
    *,
    allow_imports: Collection[str] = (),
    isolation: Isolation = "kernel",
    prelude: Path | None = None,
    dataframes: bool = False,
    has_files: bool = False,
) -> None:
    """Begin to load the language and the imports for sessions with these options, and return.

    Another process loads them, once for all of this process's sessions, and ends with this one.
    If an option is not valid or the loading fails, it is a session that reports it.

    Args:
        language: As for `Session`.
        allow_imports: As for `Session`.
        isolation: As for `Session`.
        prelude: As for `Session`.
        dataframes: As for `Session`.
        has_files: Whether the sessions will be given `files`.
    """
    with suppress(TypeError, ValueError, SandboxError):
        config = checked_config(language, isolation, allow_imports, prelude, dataframes)
        servers.get().warm(with_folder(config) if has_files else config)
