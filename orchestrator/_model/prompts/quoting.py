"""Sets the text of tools and sub-agents apart from this library's own notes to a model."""

import re
import unicodedata

from sandbox.embedding import cut

_MARK = "> "
_LIKE_A_NOTE = re.compile(
    r"error ?\(\w+\)|not run:|cancelled before it|that task|a crash (?:came|interrupted)"
    r"|the sandbox(?:'s process| has a new)|finished first:|your answer was|last_calls\(\)"
    r"|variables, functions and imports|these inputs are as|stopped by an error on|a person changed"
)
_AFTER_A_CUT = re.compile(rf"(?<= characters omitted\]\n)(?!{_MARK})")


def quoted(text: str, *, is_exposed: bool) -> str:
    """Put a mark before each line, which no note has.

    The marks cost tokens, so trusted text gets them only if it has the words of a note.
    """
    if not (is_exposed or _LIKE_A_NOTE.search(unicodedata.normalize("NFKC", text).lower())):
        return text
    return "".join(_MARK + line for line in text.splitlines(keepends=True))


def quoted_after_first_line(text: str, *, is_exposed: bool) -> str:
    """Quote a message that continues a line of ours."""
    first = "".join(text.splitlines(keepends=True)[:1])
    return first + quoted(text[len(first) :], is_exposed=is_exposed)


def cut_quoted(text: str, limit: int | None) -> str:
    """Cut text that may be quoted, and mark the line that the cut begins."""
    shortened = cut(text, limit)
    is_quoted = text.startswith(_MARK) or f"\n{_MARK}" in text
    return _AFTER_A_CUT.sub(_MARK, shortened) if is_quoted and shortened != text else shortened
