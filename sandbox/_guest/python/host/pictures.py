"""The ways in which a Python snippet shows an image: `show`, its value, and `plt.show()`."""

import io
import sys
from collections.abc import Callable, Iterator
from typing import Any

from sandbox._guest.channel import Channel
from sandbox._guest.python.host.functions import call_host
from sandbox._wire.drawings import as_png, drawing_of
from sandbox._wire.messages import SHOW

_ITEMS_SEARCHED = 100
_LEVELS_SEARCHED = 3  # as in `fig, axes`, where the axes are a grid


class Pictures:
    def __init__(self, channel: Channel) -> None:
        """Make this after the allowed packages have been imported."""
        self._channel = channel
        if "matplotlib" in sys.modules:
            _install_backend(self.show)

    def show(self, image: object) -> None:
        """Show a figure, a PIL image, the bytes of an image file, or an image from a function."""
        if (drawing := drawing_of(image)) is not None:
            image = as_png(drawing)
        elif isinstance(image, io.BytesIO):
            image = image.getvalue()
        elif not isinstance(image, bytes | bytearray | memoryview | dict):
            image = None  # the host says what `show` takes
        call_host(self._channel, False, SHOW, image)

    def show_value(self, value: object) -> None:
        """Show the figures and PIL images in a snippet's value, unless it has shown them itself."""
        if "PIL.Image" not in sys.modules:  # matplotlib's figures import it too
            return
        for drawing in {id(each): each for each in _drawings_in(value, _LEVELS_SEARCHED)}.values():
            try:
                call_host(self._channel, False, SHOW, as_png(drawing), if_new=True)
            except MemoryError:
                raise
            except Exception as error:  # the snippet's own work has succeeded
                print(f"An image in the value was not shown: {error}")
                return


def _drawings_in(value: Any, levels: int) -> Iterator[Any]:
    if (drawing := drawing_of(value)) is not None:
        yield drawing
    elif levels and _may_hold_drawings(value) and len(value) <= _ITEMS_SEARCHED:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _drawings_in(item, levels - 1)


def _may_hold_drawings(value: Any) -> bool:
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return bool(value.ndim and value.dtype.hasobject)
    return type(value) in (list, tuple, dict)


def _install_backend(show: Callable[[object], None]) -> None:
    """Make `plt.show()` send its figures to the host, where a desktop would open windows."""
    import matplotlib
    from matplotlib.backend_bases import FigureCanvasBase, FigureManagerBase

    class FigureManager(FigureManagerBase):
        def show(self) -> None:
            show(self.canvas.figure)

        @classmethod
        def pyplot_show(cls, *, block: bool | None = None) -> None:
            from matplotlib import pyplot

            # A script resumes once its windows are closed, so its next plot starts a new figure.
            try:
                for number in pyplot.get_fignums():
                    show(pyplot.figure(number))
            finally:
                pyplot.close("all")

    # Every backend without windows inherits this, so it holds after `matplotlib.use("Agg")` too.
    FigureCanvasBase.manager_class = FigureManager  # type: ignore[assignment]
    matplotlib.use("agg")
