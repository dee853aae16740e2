"""Shows plotly's figures as HTML files in the working folder, since only a browser draws them."""

import hashlib
import importlib
import itertools
from pathlib import Path
from typing import Any

from sandbox._guest.confinement import environment
from sandbox._guest.python.packages.import_hooks import ImportHooks
from sandbox._wire.dataframes.objects import is_instance

_HTML_OPTIONS = {
    **{name: name for name in ("config", "auto_play", "post_script", "animation_opts")},
    "width": "default_width",
    "height": "default_height",
}
"""The name that each of the options of `show` has in `to_html`."""


def is_plotly_figure(value: object) -> bool:
    return is_instance(value, "plotly.basedatatypes", "BaseFigure")


class PlotlyPages:
    def __init__(self, hooks: ImportHooks) -> None:
        self._written: set[bytes] = set()
        hooks.add("plotly.io", self._adapt)

    def begin_run(self) -> None:
        self._written.clear()

    def write(self, figure: Any, *, if_new: bool = False, **options: Any) -> None:
        """Write a page that needs no network. With `if_new`, skip one that this run has written."""
        # plotly would give the element a random id, and a replay has to write the same bytes.
        to_html = importlib.import_module("plotly.io").to_html
        html = to_html(figure, div_id="figure", **options).encode()
        digest = hashlib.sha256(html).digest()
        if if_new and digest in self._written:
            return
        # A snippet may have changed its current folder.
        folder = Path(*environment.folders[:1])
        paths = (folder / f"figure-{number}.html" for number in itertools.count(1))
        path = next(path for path in paths if not path.exists())
        try:
            path.write_bytes(html)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self._written.add(digest)
        print(f"The figure was saved as {path.name}.")

    def _adapt(self, plotly_io: Any) -> None:
        def show(fig: Any, renderer: object = None, validate: bool = True, **options: Any) -> None:
            """Save a figure as an HTML file in the working folder, whatever the renderer."""
            known = {
                name: options[given]
                for given, name in _HTML_OPTIONS.items()
                if options.get(given) is not None
            }
            self.write(fig, validate=validate, **known)

        plotly_io.show = show
