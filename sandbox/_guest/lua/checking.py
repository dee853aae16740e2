"""Finds where a Lua snippet uses a part of Lua's library that the sandbox withholds."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

_TOKEN = re.compile(
    r"""
      --\[(=*)\[.*?\]\1\] | --[^\n]*
    | \[(=*)\[.*?\]\2\] | "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+'
    | \w+ | \.\.+ | \S
    """,
    re.VERBOSE | re.DOTALL,
)
_BEGINS_A_CALL_OR_INDEX = tuple(".:([{\"'")


def uses_of(names: Collection[str], code: str) -> Iterator[tuple[str, int]]:
    """Yield each call or index of one of these globals or `library.fields`, with its line.

    The code must compile. A name is skipped if it also occurs in any other way, because the
    snippet then defines it, or tests whether it exists.
    """
    tokens = [token for token in _TOKEN.finditer(code) if not token[0].startswith("--")]
    texts = ["", *(token[0] for token in tokens), "", "", ""]
    uses: defaultdict[str, list[int]] = defaultdict(list)
    skipped: set[str] = set()
    for at, token in enumerate(tokens, 1):
        if texts[at - 1] in (".", ":"):
            continue
        for length in (1, 3):
            name, after = "".join(texts[at : at + length]), texts[at + length]
            is_use = after.startswith(_BEGINS_A_CALL_OR_INDEX) and not after.startswith("..")
            if not is_use or texts[at - 1] == "function":
                skipped.add(name)
            elif name in names:
                uses[name].append(token.start())
    for name, places in uses.items():
        if skipped.isdisjoint((name, name.partition(".")[0])):
            line, counted = 1, 0
            for place in places:
                line, counted = line + code.count("\n", counted, place), place
                yield name, line
