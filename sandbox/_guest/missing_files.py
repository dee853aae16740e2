"""Finds the file that was meant, when a name that is missing only looks the same as its name.

A model reads a name in a listing, and writes it back with other characters: an accented letter in
one piece, or an ordinary space where a screenshot's name has a narrow one.
"""

import os
import re
import unicodedata
from collections.abc import Iterator

_SEARCHES_IN_A_RUN = 20
_LONGEST_MESSAGE = 5000
_SAYS_MISSING = ("no such file", "no files found", "not found", "does not exist")
_NAMES_IN_A_MESSAGE = (r"'([^'\n]+)'", r'"([^"\n]+)"', r": ([^:\n]+)", r"^(.+) not found")
_INVISIBLE = ("Mn", "Cf", "Cc")
_ALIKE = str.maketrans(
    "\u2010\u2012\u2013\u2014\u2015\u2212"  # dashes
    "\u2018\u2019\u02bc\u2032\u201c\u201d\ua789\u2236"  # quotation marks and colons
    "\u0430\u0432\u0435\u043a\u043c\u043d\u043e\u0440\u0441\u0442\u0443\u0445\u0456"  # Cyrillic
    "\u03b1\u03b2\u03b5\u03b9\u03ba\u03bf\u03c1\u03c4\u03c7",  # Greek
    "------''''\"\"::abekmhopctyxiabeikoptx",
)


class MissingFiles:
    """Each method returns a sentence that names the file which was probably meant, or ""."""

    def __init__(self, escape: str | None = None) -> None:
        """`escape` formats a code point for a string of the language, unless that is Python."""
        self._escape = escape
        self.begin_run()

    def begin_run(self) -> None:
        self._searches = 0
        self.last = ""
        """The name that this run has most recently failed to find."""

    def after_miss(self, path: str) -> str:
        """Code may try many names to see which exist, so only a run's first few are looked into."""
        self.last = path
        self._searches += 1
        return self.for_path(path) if self._searches <= _SEARCHES_IN_A_RUN else ""

    def for_message(self, message: str) -> str:
        """Native libraries give a file's name only as part of their error's text."""
        message = message[:_LONGEST_MESSAGE]
        if not any(words in message.lower() for words in _SAYS_MISSING):
            return ""
        names = [name for form in _NAMES_IN_A_MESSAGE for name in re.findall(form, message)]
        return next(filter(None, map(self.for_path, names[:_SEARCHES_IN_A_RUN])), "")

    def for_path(self, path: str) -> str:
        found = next(_lookalikes("/" if path.startswith("/") else "", path.split("/")), path)
        if found == path:
            return ""
        return f'Did you mean "{"".join(map(self._written, found))}"? It only looks the same.'

    def _written(self, character: str) -> str:
        """Escape all but ASCII, so that a copy of the name is exact."""
        if character.isascii() and character.isprintable():
            return f"\\{character}" if character in '"\\' else character
        return self._escape.format(ord(character)) if self._escape else ascii(character)[1:-1]


def _lookalikes(folder: str, parts: list[str]) -> Iterator[str]:
    """Yield the paths below `folder` that exist, and whose parts look like these."""
    first, *rest = parts
    try:
        if not first or os.path.lexists(folder + first):
            names = [first]
        else:
            wanted = _appearance(first)
            with os.scandir(folder or ".") as entries:
                names = sorted(e.name for e in entries if _appearance(e.name) == wanted)
    except (OSError, ValueError):
        return
    for name in names:
        if rest:
            yield from _lookalikes(f"{folder}{name}/" if name or folder != "/" else "/", rest)
        else:
            yield folder + name


def _appearance(name: str) -> str:
    if not name.isascii():
        letters = unicodedata.normalize("NFKD", name).casefold()
        name = "".join(c for c in letters if unicodedata.category(c) not in _INVISIBLE)
        name = name.translate(_ALIKE)
    return " ".join(name.lower().split())
