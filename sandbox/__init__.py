"""Run untrusted Lua or Python in a process that the kernel confines."""

from sandbox._host.base.errors import SandboxError, SandboxUnavailable
from sandbox._host.base.limits import Limits
from sandbox._host.files.changes import Changes
from sandbox._host.files.mounts import Mount
from sandbox._host.functions.marks import sequential
from sandbox._host.values.images import Image, Media
from sandbox._host.values.result import Result, SnippetError
from sandbox._sandbox import Sandbox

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
