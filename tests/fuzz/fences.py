"""The parser that finds blocks of code in a model's reply."""

import time

from hypothesis import strategies as st

from orchestrator._model.replies.fences import parse
from tests.fuzz.properties import for_all
from tests.fuzz.strategies import LANGUAGES

TOKENS = [
    *"`~\n \t\\\"'#=[]a",
    *("```", "````", "~~~", "\r\n", "lua", "python", "json", "```lua\n", "```python\n", "\n```\n"),
    *("<think>", "</think>", "[[", "]]", "[=[", "--", "'''", '"""'),
]
JUNK = st.lists(st.sampled_from(TOKENS), max_size=25).map("".join)
SHORT_JUNK = st.lists(st.sampled_from(TOKENS), max_size=5).map("".join)

PROSE = ["Here it is:", "Use `x` or ``y``.", "It's \"so", "", "1. ~a~", "A ``` is a fence."]
LINES = {
    "lua": ["x = 1", "s = '```'", 's = "\\"```"', "s = [[\n```\n]]", "s = [=[]]\n~~~\n]=]"],
    "python": ["x = 1", "s = '```'", 's = "\\"```"', "s = '''\n```\n'''", 's = """\n~~~\n"""'],
    "json": ['{"a": "```b"}', "it's"],
}
LINES["lua"] += ["-- it's ``` here", "--[[\n```\n]]", "s = '</think>'", "", "  y = a ~ b"]
LINES["python"] += ["# it's ``` here", "s = '<think>'", "", "    y = ~a"]


@st.composite
def replies(draw):
    """A reply as a model would write it, the language of its agent, and the blocks in it."""
    language, parts, blocks = draw(LANGUAGES), [], []
    for _ in range(draw(st.integers(0, 3))):
        tag = draw(st.sampled_from(["", *LINES]))
        lines = draw(st.lists(st.sampled_from(LINES[tag or language]), max_size=4))
        body = "".join(f"{line}\n" for line in lines)
        fence = draw(st.sampled_from(["```", "````", "~~~"]))
        parts += [draw(st.sampled_from(PROSE)), f"{fence}{tag}\n{body}{fence}"]
        blocks.append((tag, body, True))
    thought = draw(st.sampled_from(["", "<think>\n```lua\nx = 0\n```\n</think>\n"]))
    text = thought + "\n".join([*parts, draw(st.sampled_from(PROSE))])
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"]))), language, blocks


@for_all(replies(), examples=200)
def the_blocks_of_a_reply_are_found_as_they_were_written(reply):
    text, language, blocks = reply
    found = parse(text, language).blocks
    assert [(block.tag, block.text, block.closed) for block in found] == blocks


@for_all(JUNK, LANGUAGES | st.none(), examples=300)
def any_text_gives_only_what_is_in_it_and_only_its_last_block_is_open(text, language):
    reply = parse(text, language)
    assert text.replace("\r\n", "\n").rstrip().endswith(reply.text)
    assert all(block.closed for block in reply.blocks[:-1])
    rest = "".join(text.split())
    for block in reply.blocks:
        rest = rest[rest.index(body := "".join(block.text.split())) + len(body) :]


@for_all(SHORT_JUNK, SHORT_JUNK.filter(bool), SHORT_JUNK, LANGUAGES, examples=40)
def a_reply_that_repeats_itself_is_read_in_linear_time(start, repeated, end, language):
    text = start + repeated * (60_000 // len(repeated)) + end
    started = time.thread_time()
    parse(text, language)
    assert time.thread_time() - started < 1  # linear time is under a tenth of that
