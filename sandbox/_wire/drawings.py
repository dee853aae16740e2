"""Writes the figures of matplotlib and seaborn, and Pillow's images, as PNG. It imports none."""

import io
from typing import Any

from sandbox._wire.dataframes.objects import is_instance
from sandbox._wire.pacing import pause

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_SEABORN_GRIDS = ("seaborn.axisgrid", "Grid"), ("seaborn.axisgrid", "JointGrid")
_SEABORN_PLOTS = ("seaborn.objects", "Plot"), ("seaborn._core.plot", "Plotter")


def is_from_seaborn(value: object) -> bool:
    return any(is_instance(value, *kind) for kind in (*_SEABORN_GRIDS, *_SEABORN_PLOTS))


def drawing_of(value: object) -> Any:
    """Return the figure or the PIL image that a value stands for, or `None` if there is none."""
    # pandas and seaborn return axes from their plots.
    if is_instance(value, "matplotlib.axes", "Axes"):
        return value.get_figure(root=True)  # type: ignore[attr-defined]
    if is_from_seaborn(value):
        return getattr(value, "figure", value)  # a plot has no figure until it is drawn
    is_figure = is_instance(value, "matplotlib.figure", "Figure")
    return value if is_figure or is_instance(value, "PIL.Image", "Image") else None


class _PausingFile(io.BytesIO):
    def write(self, data: Any) -> int:
        pause()
        return super().write(data)


def as_png(drawing: Any) -> bytes:
    """Encode what `drawing_of` returned."""
    file = _PausingFile()
    if is_instance(drawing, "PIL.Image", "Image"):
        (drawing if drawing.mode in _PNG_MODES else drawing.convert("RGBA")).save(file, "PNG")
    else:
        save = drawing.save if is_from_seaborn(drawing) else drawing.savefig
        # The tight box takes in the labels and legends that reach past the figure's edge.
        save(file, format="png", bbox_inches="tight")
    return file.getvalue()
