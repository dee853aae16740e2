"""Saves the files that a cell's turn has made, and links to them."""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from orchestrator._api.new_files import write_new
from orchestrator._display.text import visible
from orchestrator._notebook.magics import bundles
from orchestrator._notebook.magics.cell_output import CellOutput

_MOST_LINKS = 50
_MOST_PROBLEMS = 5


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
        address = quote(os.fsencode(os.path.relpath(path, home)))
        # With `download`, a click saves a page or an SVG picture, and does not open it.
        link = f'<a href="./{address}" download="{bundles.escaped(path.name)}">'
        items.append(f"Saved {link}{bundles.escaped(str(path))}</a> ({_size(size)})")
        lines.append(f"Saved {visible(str(path))} ({_size(size)})")
    if (more := len(saved) - _MOST_LINKS) > 0:
        lines.append(visible(f"Saved {more:,} more in {folder}"))
        items.append(bundles.escaped(lines[-1]))
    return {"text/html": bundles.block("<br>".join(items)), "text/plain": "\n".join(lines)}


def _size(size: int) -> str:
    if size < 1024:
        return "1 byte" if size == 1 else f"{size:,} bytes"
    return f"{size / 1024:.1f} kB" if size < 2**20 else f"{size / 2**20:.1f} MB"
