"""The ways in which a Python snippet shows a picture.

Those are `show`, `display`, a package's own `show`, its value, and leaving a figure open.
"""

import io
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from sandbox._guest.channel import Channel
from sandbox._guest.python.host.functions import call_host
from sandbox._guest.python.language.library import Halted
from sandbox._guest.python.packages.import_hooks import ImportHooks
from sandbox._guest.python.packages.plotly_pages import PlotlyPages, is_plotly_figure
from sandbox._guest.python.packages.pyplot import Pyplot
from sandbox._wire.dataframes.objects import is_instance
from sandbox._wire.drawings import as_png, drawing_of, is_from_seaborn
from sandbox._wire.messages import SHOW

_ITEMS_SEARCHED = 100
_LEVELS_SEARCHED = 3  # as in `fig, axes`, where the axes are a grid


class Pictures:
    def __init__(self, channel: Channel, hooks: ImportHooks) -> None:
        self._channel = channel
        self._pyplot = Pyplot(hooks, self.show)
        self._pages = PlotlyPages(hooks)
        self._shown: weakref.WeakSet[Any] = weakref.WeakSet()
        """The figures of matplotlib that this run has shown, or has failed to."""
        self._is_format_2 = False

    def begin_run(self, is_format_2: bool) -> None:
        self._is_format_2 = is_format_2
        self._shown.clear()
        self._pages.begin_run()
        self._pyplot.begin_run(is_format_2)

    def end_run(self) -> None:
        if not self._is_format_2:
            self.show_open_figures()
            self._pyplot.close_all()

    def show(self, image: object) -> None:
        """Show a figure, a PIL image, the bytes of an image file, or an image from a function."""
        if is_plotly_figure(image):
            return self._pages.write(image)
        if (drawing := drawing_of(image)) is not None:
            image = self._rendered(drawing)
        elif isinstance(image, io.BytesIO):
            image = image.getvalue()
        elif not isinstance(image, bytes | bytearray | memoryview | dict):
            image = None  # the host says what `show` takes
        call_host(self._channel, False, SHOW, image)
        return None

    def display(self, *values: object, **options: object) -> None:
        """Show each figure or PIL image, and print the `repr` of any other value."""
        for value in values:
            if is_plotly_figure(value) or drawing_of(value) is not None:
                self.show(value)
            else:
                print(repr(value))

    def show_value(self, value: object) -> None:
        """Show the figures and PIL images in a snippet's value, unless it has shown them itself."""
        if "PIL.Image" in sys.modules or "plotly" in sys.modules:  # matplotlib imports PIL
            found = _pictures_in(value, _LEVELS_SEARCHED)
            if self._is_format_2:
                found = (each for each in found if not is_from_seaborn(each))
            self._show_new(found, "An image in the value")

    def show_open_figures(self) -> None:
        if figures := self._pyplot.open_figures():
            self._show_new(figures, "An open figure")

    def _show_new(self, pictures: Iterable[Any], what: str) -> None:
        drawings = (each if is_plotly_figure(each) else drawing_of(each) for each in pictures)
        waiting = list({id(each): each for each in drawings}.values())
        failures = []
        for at, drawing in enumerate(waiting):
            if self._channel.halted:
                return
            image = None
            try:
                if is_plotly_figure(drawing):
                    self._pages.write(drawing, if_new=True)
                elif not (_is_figure(drawing) and drawing in self._shown and not drawing.stale):
                    image = self._rendered(drawing)
                    call_host(self._channel, False, SHOW, image, if_new=True)
            except MemoryError:
                raise
            except Halted:
                return
            except Exception as error:  # the snippet's own work does not depend on this
                failures.append(f"{what} was not shown: {error}")
                # The host is probably full, and drawing a hundred more would take seconds.
                if image and (rest := len(waiting) - at - 1):
                    failures.append(f"The {rest} after it were not shown either.")
                    break
        for failure in failures:
            print(failure)

    def _rendered(self, drawing: Any) -> bytes:
        try:
            return as_png(drawing)
        finally:
            if _is_figure(drawing):
                self._shown.add(drawing)
                drawing.stale = False  # matplotlib sets it again at any change


def _is_figure(value: object) -> bool:
    return is_instance(value, "matplotlib.figure", "Figure")


def _pictures_in(value: Any, levels: int) -> Iterator[Any]:
    if is_plotly_figure(value) or drawing_of(value) is not None:
        yield value
    elif levels and _may_hold_pictures(value) and len(value) <= _ITEMS_SEARCHED:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _pictures_in(item, levels - 1)


def _may_hold_pictures(value: Any) -> bool:
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return bool(value.ndim and value.dtype.hasobject)
    return type(value) in (list, tuple, dict)
