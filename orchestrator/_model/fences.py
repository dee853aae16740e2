"""Finding the code in a reply, for the text protocol."""

import re
import textwrap
from dataclasses import dataclass

LANGUAGES = {"lua": "lua", "python": "python", "python3": "python", "py": "python"}

_THOUGHT_OR_OPENING = re.compile(
    r"""
      (?P<thought> <think>.*?(?:</think>|\Z) )
    | (?P<thought_end> </think> )
    # A fence starts a line, unless its tag shows that it is not just being talked about.
    | (?: ^(?P<indent>[ \t]*) | (?<!`)(?=`{3,}(?:lua|python3?|py)\b) )
      (?P<fence>`{3,}|~{3,}) [ \t]* (?P<tag>[\w+#-]*)
      (?: [^\n`]*(?:\n|\Z) | [ \t]+ )
    """,
    re.VERBOSE | re.MULTILINE | re.DOTALL | re.IGNORECASE,
)
_SHORT_STRING = r"""  "(?:\\.|[^"\\\n])*+"?  |  '(?:\\.|[^'\\\n])*+'?  """
# Strings and comments, inside which a fence is only text.
_QUOTED = {
    "lua": rf"(?:--)?\[(?P<level>=*)\[.*?(?:\](?P=level)\]|\Z) | --[^\n]* | {_SHORT_STRING}",
    "python": rf"""(?P<q>\"\"\"|''')(?:\\.|.)*?(?:(?P=q)|\Z) | \#[^\n]* | {_SHORT_STRING}""",
}


@dataclass(frozen=True)
class Block:
    tag: str
    text: str
    closed: bool


@dataclass(frozen=True)
class Reply:
    text: str
    """The whole reply, without the model's thoughts."""
    blocks: list[Block]

    def code(self, language: str) -> list[Block]:
        """Pick the blocks to run. Beside a tagged one, an untagged block is usually fake output."""
        tagged = [block for block in self.blocks if LANGUAGES.get(block.tag) == language]
        return tagged or [block for block in self.blocks if not block.tag]


def parse(text: str, language: str | None) -> Reply:
    text = text.replace("\r\n", "\n")
    kept: list[str] = []
    blocks: list[Block] = []
    at = 0
    while match := _THOUGHT_OR_OPENING.search(text, at):
        kept.append(text[at : match.start()])
        at = match.end()
        if match["thought_end"]:  # some chat templates write the opening tag themselves
            kept, blocks = [], []
        elif match["fence"]:
            tag = match["tag"].lower()
            closing = _closing(text, at, match["fence"], LANGUAGES.get(tag) if tag else language)
            body = text[at : closing.start() if closing else None]
            blocks.append(
                Block(tag, textwrap.dedent(body) if match["indent"] else body, bool(closing))
            )
            at = closing.end() if closing else len(text)
            kept.append(text[match.start() : at])
    return Reply("".join([*kept, text[at:]]).strip(), blocks)


def _closing(text: str, start: int, fence: str, language: str | None) -> re.Match[str] | None:
    closing = f"{fence}{fence[0]}*"
    if language:
        tokens = re.compile(f"{_QUOTED[language]} | (?P<closing>{closing})", re.VERBOSE | re.DOTALL)
        for token in tokens.finditer(text, start):
            if token["closing"]:
                return token
    # The block is not code, or it is code with a string left open, which running it will report.
    return re.compile(rf"{closing}(?=[ \t]*$)", re.MULTILINE).search(text, start)
