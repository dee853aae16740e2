"""Splits the text of a reply into thoughts, prose and fenced blocks, in linear time."""

import re
import textwrap
from dataclasses import dataclass
from itertools import zip_longest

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
_OUTPUT_WORD = r"(?:outputs?|results?|observation|stdout|value|response|out(?=\[))"
_OUTPUT_LABEL = re.compile(
    rf"""^[ \t*#>_(]{{0,9}}+ (?:\w{{1,20}}+[ _]){{0,2}}
    (?: {_OUTPUT_WORD} (?:\[\d++\])? [*_]{{0,2}}+ (?: : | [ \t]*+$ ) | error[ ]\(\w++\): )
    | [<\[][|\uff5c]? \w{{0,20}}?[_▁]? {_OUTPUT_WORD} [\w▁]{{0,20}}+ [|\uff5c]?[>\]]""",
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
)
"""A line or a tag that introduces what some code gave, such as "Output:" or `<tool_response>`."""
_SHORT_STRING = r"""  "(?:\\.|[^"\\\n])*+"?  |  '(?:\\.|[^'\\\n])*+'?  """
# Strings and comments, inside which a fence is only text.
_QUOTED = {
    "lua": rf"(?:--)?\[(?P<level>=*)\[.*?(?:\](?P=level)\]|\Z) | --[^\n]* | {_SHORT_STRING}",
    "python": rf"""(?P<q>\"\"\"|''')(?:\\.|.)*?(?:(?P=q)|\Z) | \#[^\n]* | {_SHORT_STRING}""",
}
_HIDDEN_LINE = re.compile(
    r"\\n(?:\\t|[ \t])*+(?:[\w.:]++[ ]?[-+]?[(={\[,]|\w++$|(?:return|local|import|from|for|if)\b)"
)


@dataclass(frozen=True)
class Block:
    tag: str
    text: str
    closed: bool
    span: tuple[int, int]
    """Where it is in the reply, with its fences."""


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
            body = textwrap.dedent(body) if match["indent"] else body
            at = closing.end() if closing else len(text)
            blocks.append(Block(tag, body, bool(closing), (match.start(), at)))
    return ParsedReply(text[start:].strip(), blocks, "".join([*prose, text[at:]]))


def before_invented_output(text: str, language: str) -> str:
    """Cut a reply after the first block of code that is followed by what it supposedly gave."""
    text = text.replace("\r\n", "\n")
    reply = parse(text, language)
    code = {block.span for block in reply.code(language)}
    for block, following in zip_longest(reply.blocks, reply.blocks[1:]):
        gap = text[block.span[1] : following.span[0] if following else None]
        label = _OUTPUT_LABEL.search(gap)
        # A label with nothing but code after it, such as "Print the result:", is only a heading.
        has_output = label and (gap[label.end() :].strip() or (following and not following.tag))
        if block.span in code and (has_output or (following and following.span not in code)):
            return text[: block.span[1]]
    return text


def has_escaped_line_breaks(code: str, language: str) -> bool:
    """Say whether code has come as one line, with a backslash and `n` for each line break."""
    if "\n" in code.strip() or "\\n" not in code:
        return False
    tokens = re.compile(rf"{_QUOTED[language]} | (?P<found>\\n)", re.VERBOSE | re.DOTALL)
    return any(
        token["found"] or (token[0].startswith(("#", "--")) and _HIDDEN_LINE.search(token[0]))
        for token in tokens.finditer(code)
    )


def _outside_strings(pattern: str, language: str, text: str, start: int) -> re.Match[str] | None:
    tokens = re.compile(f"{_QUOTED[language]} | (?P<found>{pattern})", re.VERBOSE | re.DOTALL)
    return next((token for token in tokens.finditer(text, start) if token["found"]), None)
