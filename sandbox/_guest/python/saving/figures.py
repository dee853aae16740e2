"""Saves pyplot's open figures, which a snippet can keep drawing in with no variable.

Every use of a name that is private to matplotlib is in this module.
"""

import sys
from typing import Any

from sandbox._guest.python.saving.definitions import Key

PYPLOT = "matplotlib.pyplot"


def _registry() -> Any:
    return sys.modules["matplotlib._pylab_helpers"].Gcf


def open_figures() -> dict[Key, Any]:
    """Return each figure with its number. The current one is the last."""
    managers = _registry().figs.items() if PYPLOT in sys.modules else ()
    return {(PYPLOT, f"figure({n})"): (n, manager.canvas.figure) for n, manager in managers}


def reopen_figures(figures: list[tuple[int, Any]]) -> None:
    """Loading a figure opens it under the next free number, so put back the numbers and order."""
    if PYPLOT in sys.modules:
        _registry().figs.clear()
        for number, figure in figures:
            figure.canvas.manager.num = number
            _registry()._set_new_active_manager(figure.canvas.manager)
