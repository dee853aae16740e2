"""Every private name of ipykernel that this package uses.

A notebook's kernel may be older than the `notebook` extra asks for. Its version says so, and no
name is read with a default, so a release that renames one fails loudly.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def is_supported() -> bool:
    """Say whether the running kernel is recent enough for the other functions here."""
    ipykernel = sys.modules.get("ipykernel")
    return ipykernel is not None and ipykernel.version_info >= (7, 4)


def client_of_running_cell(kernel: Any) -> Any:
    """Return the address of the front end that sent the running cell."""
    return kernel._get_shell_context_var(kernel._shell_parent_ident)


def watch_arrivals(comm: Any, see: Callable[[Any], None]) -> None:
    """Show `see` each message for a comm, on the thread that routes the kernel's requests."""
    route = comm._reply_subshell_for

    def see_and_route(data: Any, default: str | None) -> Any:
        see(data)
        return route(data, default)

    comm._reply_subshell_for = see_and_route


def watch_requests(kernel: Any, see: Callable[[dict[str, Any]], None]) -> None:
    """Show `see` the header and metadata of each request as it arrives, before it is queued."""

    async def see_and_route(frames: Any) -> None:
        with suppress(Exception):  # the kernel reports a message that it cannot read
            _, message = kernel.session.feed_identities(frames, copy=False)
            see(kernel.session.deserialize(message, content=False, copy=False))
        await kernel.shell_channel_thread_main(frames)

    stream = kernel.shell_stream
    stream.io_loop.add_callback(stream.on_recv, see_and_route, copy=False)


def abort_request(kernel: Any, stream: Any, request: dict[str, Any], client: Any) -> None:
    """Tell the front end that a queued cell will not be run."""
    kernel._send_abort_reply(stream, request, client)


def guard_queue(kernel: Any, may_abort: Callable[[], bool]) -> None:
    """Ask `may_abort` before the kernel aborts all that is queued behind a cell that has failed."""
    abort = kernel._abort_queues

    def abort_if_allowed(subshell_id: str | None = None) -> None:
        if subshell_id or may_abort():
            abort(subshell_id)

    kernel._abort_queues = abort_if_allowed
