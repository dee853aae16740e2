"""Writes a cell's output from a thread, in batches, so that the event loop never waits for it."""

import contextvars
import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from IPython.display import display

from orchestrator._api.new_files import write_new
from orchestrator._display.text import printable, visible
from orchestrator._notebook.magics import bundles
from sandbox import Image

_SECONDS_BETWEEN_WRITES = 0.1
# Jupyter's server drops a kernel's output while it is above 1 MB or 1,000 messages a second.
_PRINTED_HEAD, _PRINTED_TAIL = 400_000, 100_000
_WORDS_WHILE_WRITTEN = 10_000
_MOST_IMAGES, _IMAGES_SIZE = 50, 50 * 2**20
_MOST_LINKS = 50
_MOST_PROBLEMS = 5
# An untrusted notebook drops a link's `download`, so that a click would open a snippet's page. It
# drops this style sheet too, which leaves the link hidden and the path shown.
_SHOW_LINKS = "<style>.orc-download {display: inline !important}</style>"
_LINK = '<a class="orc-download" style="display:none" href="./{}" download="{}">Download</a>'


@dataclass(eq=False)
class ShownReply:
    """The words of one reply of a model, which have one place in the cell's output."""

    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False
    handle: Any = None


class CellOutput:
    """Make it and leave its `with` block in the cell's own thread. Only `flush` ever waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        """Guards `_waiting`, and is never held during a write."""
        self._writing = threading.Lock()
        self._waiting: list[list[str] | ShownReply | Callable[[], object]] = []
        self._room = _PRINTED_HEAD
        self._tail = ""
        self._has_left_out_text = False
        self._images = self._images_size = self._images_left_out = 0
        self._notes: set[str] = set()
        self._over = threading.Event()
        # ipykernel finds the cell that an output belongs to in the context.
        self._context = contextvars.copy_context()
        self._thread = threading.Thread(target=self._write_regularly, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self._has_left_out_text:
            self._tail = f"\n[The middle of this output is left out.]\n{self._tail}"
        self._add([self._tail])
        if self._images_left_out:
            self.note(f"Pictures past this cell's limit, not shown: {self._images_left_out:,}.")
        self.flush()

    @property
    def is_full(self) -> bool:
        """Whether further text is held back, so that only its end is shown when the cell ends."""
        return not self._room

    def print(self, text: str) -> None:
        head, rest = text[: self._room], text[self._room :]
        self._room -= len(head)
        if head:
            self._add([head])
        if rest:
            self._has_left_out_text |= len(self._tail) + len(rest) > _PRINTED_TAIL
            self._tail = (self._tail + rest[-_PRINTED_TAIL:])[-_PRINTED_TAIL:]

    def note(self, text: str) -> None:
        """Tell the user something beside the cell's own output, once."""
        if text not in self._notes:
            self._notes.add(text)
            self._add(lambda: print(printable(text), file=sys.stderr, flush=True))

    def show_image(self, image: Image) -> None:
        if self._images == _MOST_IMAGES or self._images_size + len(image.data) > _IMAGES_SIZE:
            self._images_left_out += 1
            return
        self._images += 1
        self._images_size += len(image.data)
        self._add(lambda: display(bundles.of_image(image), raw=True))

    def show(self, bundle: bundles.Bundle) -> None:
        self._add(partial(display, bundle, raw=True))

    def redraw(self, reply: ShownReply) -> None:
        """Show a reply as it is at the next write. One that has no words is taken away."""
        self._add(reply)

    def flush(self) -> None:
        """Write all that is waiting. Do not call this on an event loop."""
        with self._writing:
            with self._lock:
                waiting, self._waiting = self._waiting, []
            for each in waiting:
                self._context.run(_write, each)

    def _add(self, item: list[str] | ShownReply | Callable[[], object]) -> None:
        with self._lock:
            last = self._waiting[-1] if self._waiting else None
            if isinstance(item, list) and isinstance(last, list):
                last += item
            elif item is not last:
                self._waiting.append(item)

    def _write_regularly(self) -> None:
        while not self._over.wait(_SECONDS_BETWEEN_WRITES):
            self.flush()


def _write(item: list[str] | ShownReply | Callable[[], object]) -> None:
    if isinstance(item, ShownReply):
        _draw(item)
    elif not isinstance(item, list):
        item()
    elif text := "".join(item):
        # A carriage return redraws a line of progress, and reaches only the snippet's own text.
        print("\r".join(map(printable, text.split("\r"))), end="", flush=True)


def _draw(reply: ShownReply) -> None:
    text = "".join(reply.pieces[:]).strip()
    # Each update carries all that is shown, so a long reply shows only its end until it is whole.
    if not reply.is_whole and len(text) > _WORDS_WHILE_WRITTEN:
        text = f"...{text[-_WORDS_WHILE_WRITTEN:]}"
    if reply.handle:
        reply.handle.update(bundles.of_words(text) if text else bundles.NOTHING, raw=True)
    elif text:
        reply.handle = display(bundles.of_words(text), raw=True, display_id=True)


def save_and_link(files: Mapping[str, bytes], folder: Path, home: Path, output: CellOutput) -> None:
    """Write files to `folder`, replacing none. Links lead from `home`, the notebook's folder."""
    saved, problems = [], []
    for name, data in sorted(files.items()):
        try:
            saved.append((write_new(folder, name, data, reuse=True), len(data)))
        except OSError as error:
            problems.append(f"{name} ({error.strerror})")
    if saved:
        output.show(_links(saved, folder, home))
    if problems:
        more = len(problems) - _MOST_PROBLEMS
        listed = ", ".join(problems[:_MOST_PROBLEMS]) + (f", and {more:,} more" if more > 0 else "")
        output.note(f"--out {folder}: not saved, and still in the sandbox: {listed}")


def _links(saved: list[tuple[Path, int]], folder: Path, home: Path) -> bundles.Bundle:
    items, lines = [], []
    for path, size in saved[:_MOST_LINKS]:
        relative = os.path.relpath(path, home)
        shown = str(path.absolute()) if relative.startswith("../") else relative
        lines.append(f"Saved {visible(shown)} ({_size(size)})")
        link = _LINK.format(quote(os.fsencode(relative)), bundles.escaped(path.name))
        items.append(f"{bundles.escaped(lines[-1])} {link}")
    if (more := len(saved) - _MOST_LINKS) > 0:
        lines.append(visible(f"Saved {more:,} more in {folder}"))
        items.append(bundles.escaped(lines[-1]))
    markup = bundles.block(_SHOW_LINKS + "<br>".join(items))
    return {"text/html": markup, "text/plain": "\n".join(lines)}


def _size(size: int) -> str:
    if size < 1024:
        return "1 byte" if size == 1 else f"{size:,} bytes"
    return f"{size / 1024:.1f} kB" if size < 2**20 else f"{size / 2**20:.1f} MB"
