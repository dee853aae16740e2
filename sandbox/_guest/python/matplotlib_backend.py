"""Makes `plt.show()` send its figures to the host, where a desktop would open windows."""

from collections.abc import Callable

import matplotlib
from matplotlib.backend_bases import FigureCanvasBase, FigureManagerBase


def install(show: Callable[[object], None]) -> None:
    class FigureManager(FigureManagerBase):
        def show(self) -> None:
            show(self.canvas.figure)

        @classmethod
        def pyplot_show(cls, *, block: bool | None = None) -> None:
            from matplotlib import pyplot

            # A script goes on once its windows are closed, so its next plot starts a new figure.
            try:
                for number in pyplot.get_fignums():
                    show(pyplot.figure(number))
            finally:
                pyplot.close("all")

    # Every backend without windows inherits this, so it holds after `matplotlib.use("Agg")` too.
    FigureCanvasBase.manager_class = FigureManager  # type: ignore[assignment]
    matplotlib.use("agg")
