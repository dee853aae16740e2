"""Every private name of ipykernel that this package uses.

A notebook's kernel may be older than the `notebook` extra asks for. Its version says so, and no
name is read with a default, so a release that renames one fails loudly.
"""

import sys
from collections.abc import Callable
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
