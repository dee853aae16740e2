"""Splits the text of a reply into thoughts, prose and fenced blocks, in linear time."""

import re
import textwrap
from dataclasses import dataclass

LANGUAGES = {"lua": "lua", "python": "python", "python3": "python", "py": "python"}

# A closing tag that follows a space or a quote, or that begins a sentence, is only being mentioned.
_THOUGHT_END = r"""(?:^</think>(?![ ]\w)|(?<=[^\s`'"(*])</think>)"""
_FIRST_THOUGHT = re.compile(
    rf"\s*+<think>(?:.*?{_THOUGHT_END}|(?![ ]\w).*?(?:</think>|\Z))",
    re.MULTILINE | re.DOTALL | re.IGNORECASE,
)
# The quantifiers are possessive, since a model can degenerate into a long run of one character.
_TAG_OR_OPENING = re.compile(
    rf"""
      (?P<thought> <think> )
    | (?P<thought_end> {_THOUGHT_END} )
    # A fence starts a line, unless its tag shows that it is not just being talked about.
    | (?: ^(?P<indent>[ \t]*+) | (?<!`)(?=```++(?:lua|python3?|py)\b) )
      (?P<fence>```++|~~~++)
      (?: [ \t]*+ (?P<tag>[\w+#-]*+) (?: [^\n`]*+(?:\n|\Z) | [ \t]++ ) | [ \t]++ )
    """,
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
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
class ParsedReply:
    text: str
    """The whole reply, without the model's thoughts."""
    blocks: list[Block]
    prose: str
    """The text outside the blocks."""

    def code(self, language: str) -> list[Block]:
        """Pick the blocks to run. Beside a tagged one, an untagged block is usually fake output."""
        tagged = [block for block in self.blocks if LANGUAGES.get(block.tag) == language]
        return tagged or [block for block in self.blocks if not block.tag]


def parse(text: str, language: str | None) -> ParsedReply:
    """Read a reply. `language` is that of a block with no tag.

    Only a thought at the start is taken out of the text, because a tag anywhere else may be part of
    the answer. The blocks of a later thought are still left out.
    """
    text = text.replace("\r\n", "\n")
    at = start = thought.end() if (thought := _FIRST_THOUGHT.match(text)) else 0
    prose: list[str] = []
    blocks: list[Block] = []
    blocks_before_thought: int | None = None
    has_had_a_tag, has_open_string = start > 0, False
    while match := _TAG_OR_OPENING.search(text, at):
        prose.append(text[at : match.start() if match["fence"] else match.end()])
        at = match.end()
        if match["thought"]:
            blocks_before_thought, has_had_a_tag = len(blocks), True
        elif match["thought_end"]:
            if not has_had_a_tag:  # some chat templates write the opening tag themselves
                start, prose, blocks = at, [], []
            elif blocks_before_thought is not None:
                del blocks[blocks_before_thought:]
            blocks_before_thought, has_had_a_tag = None, True
        else:
            tag, fence = (match["tag"] or "").lower(), match["fence"]
            any_closing = f"(?<!{fence[0]}){fence[0]}{{{len(fence)},}}+"
            closing = None
            if (code := LANGUAGES.get(tag) if tag else language) and not has_open_string:
                closing = _outside_strings(any_closing, code, text, at)
                # That search went to the end of the reply, which must not happen for each block.
                has_open_string = not closing
            # The block is not code, or it has a string left open, which running it will report.
            closing = closing or re.compile(rf"(?m){any_closing}(?=[ \t]*+$)").search(text, at)
            body = text[at : closing.start() if closing else None]
            blocks.append(
                Block(tag, textwrap.dedent(body) if match["indent"] else body, bool(closing))
            )
            at = closing.end() if closing else len(text)
    return ParsedReply(text[start:].strip(), blocks, "".join([*prose, text[at:]]))


def _outside_strings(pattern: str, language: str, text: str, start: int) -> re.Match[str] | None:
    tokens = re.compile(f"{_QUOTED[language]} | (?P<found>{pattern})", re.VERBOSE | re.DOTALL)
    return next((token for token in tokens.finditer(text, start) if token["found"]), None)
