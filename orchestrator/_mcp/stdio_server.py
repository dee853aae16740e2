"""Runs an MCP server on standard input and output, so that Ctrl-C or a cancellation can stop it.

The SDK reads standard input in a thread that only the end of input can stop. So it is given a pipe
in its place, which we can close.
"""

import os
import select
from contextlib import suppress
from typing import BinaryIO

import anyio
from mcp.server import MCPServer

_STDIN = 0


async def serve_on_stdio(server: MCPServer) -> None:
    original = os.dup(_STDIN)
    reading_end, writing_end = os.pipe()
    os.dup2(reading_end, _STDIN)
    os.close(reading_end)
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.run_stdio_async)
            with os.fdopen(writing_end, "wb", buffering=0) as pipe:
                await _copy(original, pipe)
    except* BrokenPipeError:
        pass  # the client left without waiting for its answers
    finally:
        os.dup2(original, _STDIN)
        os.close(original)


async def _copy(source: int, pipe: BinaryIO) -> None:
    while True:
        with suppress(PermissionError):  # a file cannot be waited on, and is always ready
            await anyio.wait_readable(source)
        if not (data := os.read(source, select.PIPE_BUF)):
            return
        await anyio.wait_writable(pipe)
        pipe.write(data)
