"""Shows the interruption of a run as one line, in place of a traceback through this package."""

import asyncio
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

_INTERRUPTS = (KeyboardInterrupt, asyncio.CancelledError)
_LINE = "Interrupted. The run was stopped."


def shorten_interrupts(shell: Any, run_was_stopped: Callable[[], bool]) -> None:
    """Install the handler. Any other exception is shown as it would have been without it."""
    # IPython has room for one handler, so this one passes on what an earlier one asked for.
    earlier_types, earlier_handler = shell.custom_exceptions, shell.CustomTB

    def show(
        shell: Any,
        kind: type[BaseException],
        error: BaseException,
        frames: TracebackType | None,
        tb_offset: int | None = None,
    ) -> Any:
        if isinstance(error, _INTERRUPTS) and (_passes_through_us(frames) or run_was_stopped()):
            vars(error).setdefault("_render_traceback_", lambda: [_LINE])
        elif isinstance(error, earlier_types):
            return earlier_handler(kind, error, frames, tb_offset=tb_offset)
        return shell.showtraceback((kind, error, frames), running_compiled_code=True)

    shell.set_custom_exc((*earlier_types, *_INTERRUPTS), show)


def _passes_through_us(frames: TracebackType | None) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(frames))
    return any(name.startswith("orchestrator._") for name in modules)
