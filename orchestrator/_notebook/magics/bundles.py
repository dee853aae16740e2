"""Makes what a notebook displays for a snippet's or a model's text, tables and pictures.

All HTML here is written by the host, and whatever a snippet or a model chose is escaped in it.
"""

import base64
import html
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from orchestrator._display import media
from orchestrator._display.text import printable
from orchestrator._notebook.magics.tables import CANNOT_BE_DRAWN, as_html_and_text
from orchestrator._records.dataframes import has_rows
from sandbox import Image
from sandbox.embedding import cut

Bundle: TypeAlias = dict[str, str]
"""The forms of one output, by their media types."""

NOTHING: Bundle = {"text/html": "", "text/plain": ""}
_TEXT_LENGTH = 200_000
_TABLE_LENGTH = 1_000_000


def block(markup: str) -> str:
    """Wrap HTML so that MathJax leaves it alone. It would take text between two `$` as TeX."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def escaped(text: str) -> str:
    return html.escape(printable(text))


def of_words(text: str) -> Bundle:
    """Show a model's words as they are. Markdown is not rendered, because it can fetch images."""
    text = cut(text, _TEXT_LENGTH)
    style = "white-space: pre-wrap; overflow-wrap: anywhere; word-break: normal; margin: 0"
    markup = block(f'<pre style="{style}">{escaped(text)}</pre>')
    return {"text/html": markup, "text/plain": printable(text)}


def of_image(image: Image) -> Bundle:
    """The host took the media type from the bytes, and it is never that of SVG."""
    if not image.is_image:
        markup = media.element(image, 1) if media.can_embed(image) else html.escape(repr(image))
        return {"text/html": markup, "text/plain": repr(image)}
    return {image.media_type: base64.b64encode(image.data).decode(), "text/plain": repr(image)}


def show_value_safely(
    shell: Any, value: Any, table_options: Mapping[str, Any], *, is_answer: bool
) -> None:
    """Choose how IPython displays this one object, if it becomes the value of the running cell."""
    make: Callable[[Any], Bundle]
    if has_rows(value):
        make = partial(_of_table, options=table_options)
    elif isinstance(value, str) and is_answer:
        make = _of_answer
    elif isinstance(value, str | bytes) and len(value) > _TEXT_LENGTH:
        make = _of_long_text
    else:
        return
    printers = shell.display_formatter.mimebundle_formatter.singleton_printers
    printers[id(value)] = make

    def forget() -> None:  # it holds the value, so that no other object gets that id meanwhile
        printers.pop(id(value), None)
        shell.events.unregister("post_execute", forget)

    shell.events.register("post_execute", forget)


def _of_answer(text: str) -> Bundle:
    return of_words(text) | _of_long_text(text)


def _of_long_text(text: str | bytes) -> Bundle:
    return {"text/plain": cut(repr(text), _TEXT_LENGTH)}


def _of_table(value: Any, options: Mapping[str, Any]) -> Bundle:
    try:
        markup, text = as_html_and_text(value, options)
    except CANNOT_BE_DRAWN as error:
        markup, text = "", f"<a {type(value).__name__} that pandas cannot show: {error}>"
    text = printable(cut(text, _TEXT_LENGTH))
    if not 0 < len(markup) <= _TABLE_LENGTH:
        return of_words(text)
    return {"text/html": block(printable(markup)), "text/plain": text}
