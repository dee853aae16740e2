"""Has matplotlib draw the characters that a text's font lacks in an installed font that has them.

Each text gets only the fonts that it needs. A common list in `font.family` would be replaced by the
next theme, and would keep more files open than a guest may have.

Every use of a name that is private to matplotlib is in this module.
"""

import bisect
import functools
import logging
import sys
from array import array
from collections.abc import Iterable
from typing import Any

# Last Resort has a box for every character, and TeX's fonts have symbols in the place of letters.
_NOT_FALLBACKS = ("Last Resort", "cmb10", "cmex10", "cmmi10", "cmr10", "cmss10", "cmsy10", "cmtt10")
_NO_SUCH_WEIGHT = "findfont: Failed to find font weight"


class Fonts:
    def __init__(self) -> None:
        self._warnings: set[str] = set()

    def begin_run(self) -> None:
        self._warnings.clear()

    def adapt(self, text_module: Any) -> None:
        lay_out = text_module.Text._get_layout  # this comes first, in measuring and in drawing

        @functools.wraps(lay_out)
        def with_fallbacks(text: Any, *args: Any, **options: Any) -> Any:
            content, properties = text.get_text(), text.get_fontproperties()
            # With a font's file, matplotlib ignores the families.
            if not (content.isascii() or properties.get_file()):
                characters = {ord(each) for each in content if each.isprintable()}
                is_math = text._preprocess_math(content)[1]
                (_choose_one_font if is_math else _add_fallbacks)(characters, properties)
            return lay_out(text, *args, **options)

        text_module.Text._get_layout = with_fallbacks
        logging.getLogger("matplotlib.font_manager").addFilter(self._is_worth_printing)

    def _is_worth_printing(self, record: logging.LogRecord) -> bool:
        """A missing font is reported for every label, and a fallback often has only one weight."""
        message = record.getMessage()
        is_new = message not in self._warnings
        self._warnings.add(message)
        return is_new and not message.startswith(_NO_SUCH_WEIGHT)


def _add_fallbacks(characters: set[int], properties: Any) -> None:
    missing = set(characters)
    for path in _manager()._find_fonts_by_props(properties):
        missing -= _found_in(path, path.face_index, missing)
    while missing:
        family, found = _best_family(missing)
        if not found:
            return
        if family not in properties.get_family():
            properties.set_family([*properties.get_family(), family])
        missing -= found


def _choose_one_font(characters: set[int], properties: Any) -> None:
    """The text around a formula is drawn in its first font alone."""
    path = _manager()._find_fonts_by_props(properties)[0]
    if (own := _found_in(path, path.face_index, characters)) != characters:
        family, found = _best_family(characters)
        if len(found) > len(own) and family != properties.get_family()[0]:
            properties.set_family([family, *properties.get_family()])


def _best_family(characters: set[int]) -> tuple[str, set[int]]:
    """Return the family that has most of these characters, and those that it has."""
    families: dict[str, set[int]] = {}
    for font in sorted(_manager().ttflist, key=_preference):
        if font.name not in families and not font.name.startswith(_NOT_FALLBACKS):
            families[font.name] = _found_in(font.fname, font.index, characters)
            if families[font.name] == characters:
                break
    return max(families.items(), key=lambda family: len(family[1]))


def _manager() -> Any:
    return sys.modules["matplotlib.font_manager"].fontManager


def _preference(font: Any) -> tuple[object, ...]:
    """Put plain faces without serifs first, in an order that is the same in every guest."""
    is_plain = font.style == "normal" and font.weight in (400, "normal")
    return not is_plain, "Mono" in font.name, "Sans" not in font.name, font.name, font.fname


def _found_in(path: str, face: int, characters: Iterable[int]) -> set[int]:
    known = _characters_of(str(path), face)
    places = ((each, bisect.bisect_left(known, each)) for each in characters)
    return {each for each, at in places if at < len(known) and known[at] == each}


@functools.cache
def _characters_of(path: str, face: int) -> "array[int]":
    try:
        font = sys.modules["matplotlib.ft2font"].FT2Font(path, face_index=face)
    except (FileNotFoundError, PermissionError, RuntimeError):  # a guest cannot read every folder
        return array("I")
    return array("I", sorted(font.get_charmap()))
