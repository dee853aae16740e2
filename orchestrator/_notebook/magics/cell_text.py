"""Reads a cell's source as IPython would, for its line numbers and a trailing semicolon."""

from typing import Any

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, String


def numbered_as_in_the_cell(code: str, shell: Any) -> str:
    """Put an empty line before `code` for the magic's own line, and for each line above that."""
    whole: str = shell.history_manager.input_hist_raw[-1]
    above, magic, _ = whole.partition("%%")
    return "\n" * (1 + (above.count("\n") if magic and above.isspace() else 0)) + code


def without_comments_and_strings(code: str, language: str) -> str:
    tokens = get_lexer_by_name(language).get_tokens(code)
    return "".join(_stand_in(kind) or text for kind, text in tokens)


def _stand_in(token_type: Any) -> str:
    return " " if token_type in Comment else "''" if token_type in String else ""


def hides_its_value(code: str, language: str) -> bool:
    """Say whether it ends in a semicolon. That is only a habit after a `return`."""
    if ";" not in code:
        return False
    last_line = without_comments_and_strings(code, language).rstrip().rpartition("\n")[2]
    return last_line.endswith(";") and "return" not in last_line.split()
