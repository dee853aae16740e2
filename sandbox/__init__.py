"""Run untrusted Lua or Python in a process that the kernel confines."""

from sandbox._host.errors import SandboxError, SandboxUnavailable
from sandbox._host.images import Image
from sandbox._host.limits import Limits
from sandbox._host.result import Result, SnippetError
from sandbox._host.sequential import sequential
from sandbox._sandbox import Sandbox

__all__ = [
    "Image",
    "Limits",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxUnavailable",
    "SnippetError",
    "sequential",
]
