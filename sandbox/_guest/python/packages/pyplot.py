"""Makes pyplot show its figures through the host, where a desktop would open windows."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sandbox._guest.python.packages.fonts import Fonts
from sandbox._guest.python.packages.import_hooks import ImportHooks

_NOTHING_TO_SAVE = (
    "there is no figure to save, and the file would be blank. Draw the figure in this snippet and "
    "save it before you close it, or call savefig on a variable that holds it."
)


def is_blank(figure: Any) -> bool:
    return bool(figure.get_children() == [figure.patch])


class Pyplot:
    """A figure is closed once it has been shown, so that the next plot starts a new one.

    Until that plot, `plt.savefig` saves the figure that was shown last.
    """

    def __init__(self, hooks: ImportHooks, show: Callable[[Any], None]) -> None:
        self._saves_blank_figures = False
        self._fonts = Fonts()
        self._show = show
        self._pyplot: Any = None
        self._last_shown: Any = None
        self._placeholder: Any = None
        """The figure that pyplot has made by itself, because none was open."""
        hooks.add("matplotlib", _use_no_windows, loading=_with_a_folder_for_caches)
        hooks.add("matplotlib.text", self._fonts.adapt)
        hooks.add("matplotlib.pyplot", self._adapt)

    def begin_run(self, is_format_2: bool) -> None:
        self._saves_blank_figures = is_format_2
        self._fonts.begin_run()
        if not is_format_2:
            self.close_all()  # the setup, a thread or a snapshot may have opened some

    def open_figures(self) -> list[Any]:
        """Return those that have something in them. The current figure stays the current one."""
        pyplot = self._pyplot
        if not (pyplot and pyplot.get_fignums()):
            return []
        current = pyplot.gcf()
        figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
        pyplot.figure(current)
        return [figure for figure in figures if not is_blank(figure)]

    def close_all(self) -> None:
        pyplot = self._pyplot
        if pyplot and pyplot.get_fignums():
            if not is_blank(current := pyplot.gcf()):
                self._last_shown = current
            self._placeholder = None
            pyplot.close("all")

    def _adapt(self, pyplot: Any) -> None:
        self._pyplot = pyplot
        self._replace_windows(pyplot)
        self._redirect_blank_saves(pyplot)

    def _replace_windows(self, pyplot: Any) -> None:
        from matplotlib.backend_bases import FigureCanvasBase, FigureManagerBase

        owner = self

        class FigureManager(FigureManagerBase):
            def __init__(self, canvas: Any, num: Any) -> None:
                super().__init__(canvas, num)
                owner._forget_last_shown()

            def show(self) -> None:
                owner._show(self.canvas.figure)

            @classmethod
            def pyplot_show(cls, *, block: bool | None = None) -> None:
                try:
                    for figure in owner.open_figures():
                        owner._show(figure)
                finally:
                    owner.close_all()

        # matplotlib's own needs a manager, which a figure loses when it is closed.
        @functools.wraps(pyplot.Figure.show)
        def show(figure: Any, warn: bool = True) -> None:
            self._show(figure)

        pyplot.Figure.show = show
        # Every backend without windows inherits this, so it holds after `matplotlib.use` too.
        FigureCanvasBase.manager_class = FigureManager  # type: ignore[assignment]

    def _redirect_blank_saves(self, pyplot: Any) -> None:
        current_figure, save = pyplot.gcf, pyplot.Figure.savefig

        @functools.wraps(current_figure)
        def gcf() -> Any:
            if not pyplot.get_fignums():
                shown = self._last_shown
                self._placeholder, self._last_shown = current_figure(), shown
                self._placeholder.add_axobserver(self._forget_last_shown)
            return current_figure()

        @functools.wraps(save)
        def savefig(figure: Any, *args: Any, **options: Any) -> Any:
            if figure is self._placeholder and is_blank(figure) and not self._saves_blank_figures:
                if self._last_shown is None:
                    raise RuntimeError(_NOTHING_TO_SAVE)
                figure = self._last_shown
            return save(figure, *args, **options)

        pyplot.gcf, pyplot.Figure.savefig = gcf, savefig

    def _forget_last_shown(self, _: object = None) -> None:
        self._last_shown = None


def _use_no_windows(matplotlib: Any) -> None:
    matplotlib.use("agg")


@contextmanager
def _with_a_folder_for_caches() -> Iterator[None]:
    """Serve a guest that loads matplotlib by itself, as `DataFrame.plot` does."""
    if "MPLCONFIGDIR" in os.environ:
        yield
        return
    import tempfile  # a sandbox without packages does not load it

    os.environ["MPLCONFIGDIR"] = f"{tempfile.gettempdir()}/matplotlib"
    try:
        yield
        sys.modules["matplotlib"].get_cachedir()  # it remembers the answer
    finally:
        del os.environ["MPLCONFIGDIR"]
