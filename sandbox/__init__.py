"""Run untrusted Lua or Python in a process that the kernel confines."""

import importlib
from typing import TYPE_CHECKING

from sandbox._host.base.errors import SandboxError, SandboxUnavailable
from sandbox._sandbox import Sandbox

if TYPE_CHECKING:
    from sandbox._host.base.limits import Limits
    from sandbox._host.files.changes import Changes
    from sandbox._host.files.mounts import Mount
    from sandbox._host.functions.marks import sequential
    from sandbox._host.values.images import Image, Media
    from sandbox._host.values.result import Result, SnippetError
else:
    # These load on first use, so that a program's fork server starts sooner.
    _MODULES = {
        "Changes": "files.changes",
        "Image": "values.images",
        "Limits": "base.limits",
        "Media": "values.images",
        "Mount": "files.mounts",
        "Result": "values.result",
        "SnippetError": "values.result",
        "sequential": "functions.marks",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'sandbox' has no attribute '{name}'")
        return getattr(importlib.import_module(f"sandbox._host.{_MODULES[name]}"), name)

    def __dir__():
        return __all__


__all__ = [
    "Changes",
    "Image",
    "Limits",
    "Media",
    "Mount",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxUnavailable",
    "SnippetError",
    "sequential",
]
