"""Builds a `GuestConfig` from a sandbox's options, and checks that this platform supports it."""

import sys
from collections.abc import Iterable
from pathlib import Path

from sandbox._host.base.errors import SandboxError
from sandbox._host.base.extras import extra_problem
from sandbox._wire import bounds
from sandbox._wire.folders import landlock_version
from sandbox._wire.forking import GuestConfig, Isolation, Language

_DATA_PACKAGES = ("numpy", "pandas", "pyarrow")


def checked_config(
    language: Language,
    isolation: Isolation,
    allow_imports: Iterable[str],
    prelude: Path | None = None,
    dataframes: bool = False,
) -> GuestConfig:
    if language not in ("lua", "python"):
        raise ValueError(f"language must be 'lua' or 'python', not {language!r}")
    if isolation not in ("kernel", "process"):
        raise ValueError(f"isolation must be 'kernel' or 'process', not {isolation!r}")
    if isinstance(allow_imports, str):
        raise TypeError(f"allow_imports is a list of names: write [{allow_imports!r}]")
    imports = tuple(sorted(set(allow_imports)))
    if imports and language == "lua":
        raise ValueError("allow_imports is for Python: a Lua sandbox has no modules to import")
    dataframes = bool(dataframes) and language == "python"  # Lua gets records in any case
    if dataframes:
        if problem := extra_problem("data", "dataframes=True", *_DATA_PACKAGES):
            raise SandboxError(problem)
        imports = tuple(sorted({*imports, *_DATA_PACKAGES}))
    platform: str = sys.platform
    if platform == "win32":
        raise SandboxError("the sandbox needs fork(), which Windows lacks: run it under WSL")
    if platform != "linux" and isolation == "kernel":
        raise SandboxError(
            "only Linux can confine a sandbox, so run this in a Linux container. For code that you "
            f"trust, {bounds.PASS_PROCESS_ISOLATION}, which does not contain hostile code."
        )
    config = GuestConfig(
        language,
        isolation,
        imports,
        str(prelude.absolute()) if prelude else None,
        dataframes=dataframes,
    )
    # Packages load their parts late, and write caches and temporary files.
    return with_folder(config) if config.packages and can_have_folder(isolation) else config


def with_folder(config: GuestConfig) -> GuestConfig:
    if not can_have_folder(config.isolation):
        raise SandboxError(
            "a sandbox can have files only where the kernel can hold it to their folder, and this "
            "machine has no Landlock. It needs Linux 5.13 or later, with Landlock enabled. To run "
            f"without the kernel boundary, {bounds.PASS_PROCESS_ISOLATION}."
        )
    return config._replace(folder=True)


def can_have_folder(isolation: Isolation) -> bool:
    """Say whether a sandbox with this isolation can have a working folder on this machine."""
    return isolation == "process" or landlock_version() > 0
