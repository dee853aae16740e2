"""Writes matplotlib's figures and Pillow's images as PNG, without importing either package."""

import io
from collections.abc import Callable
from typing import Any

from sandbox._wire.dataframes.objects import is_instance

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def drawing_of(value: object) -> Any:
    """Return the figure or the PIL image that a value stands for, or `None` if there is none."""
    if is_instance(
        value, "matplotlib.axes", "Axes"
    ):  # pandas and seaborn return these from their plots
        return value.get_figure(root=True)  # type: ignore[attr-defined]
    is_drawing = is_instance(value, "matplotlib.figure", "Figure") or is_instance(
        value, "PIL.Image", "Image"
    )
    return value if is_drawing else None


def as_png(drawing: Any, checkpoint: Callable[[], None] = lambda: None) -> bytes:
    """Encode what `drawing_of` returned. `checkpoint` is called for each piece that is written."""

    class File(io.BytesIO):
        def write(self, data: Any) -> int:
            checkpoint()
            return super().write(data)

    file = File()
    if is_instance(drawing, "PIL.Image", "Image"):
        (drawing if drawing.mode in _PNG_MODES else drawing.convert("RGBA")).save(file, "PNG")
    else:
        # The tight box takes in the labels and legends that reach past the figure's edge.
        drawing.savefig(file, format="png", bbox_inches="tight")
    return file.getvalue()
