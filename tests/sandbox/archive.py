"""The sandboxes whose dumps are in `formats`, in a folder for each format. Those never change.

`python -m tests.sandbox.archive FOLDER` writes the dumps of the release that is installed.
"""

import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio

from sandbox.embedding import Suspended, pack_inputs
from tests.recording import Recorder, Sessions

FORMATS = Path(__file__).with_name("formats")


class Archived(NamedTuple):
    language: str
    snippets: list[str]
    options: dict = {}
    """Those that a dump does not hold."""


PYTHON = [
    "import math, random\nfrom dataclasses import dataclass\nrandom.seed(3)\n"
    "@dataclass\nclass Row:\n    n: int\nrate = echo(2)",
    "def make(n):\n    def count():\n        nonlocal n\n        n += rate\n        return n\n"
    "    return count\ncount = make(given); count(); rows = [Row(1), {'k': {1, 2}}]; "
    "data = rows[1]",
    "seen.append(scale(2)); large = [{'id': n} for n in range(2000)]; first = large[0]\n"
    "open('a', 'a').write('1'); tool = echo; echo('last')",
]
LUA = [
    "math.randomseed(3); Row = {}; Row.__index = Row; function Row:get() return self.n end\n"
    "rate = echo(2)",
    "do local n = given; function count() n = n + rate; return n end end; count()\n"
    "rows = {setmetatable({n = 1}, Row), {k = {1, 2}}}; data = rows[2]",
    "seen[1] = scale(2); large = {}; for n = 1, 2000 do large[n] = {id = n - 1} end\n"
    "first = large[1]; do local f = io.open('a', 'a'); f:write('1'); f:close() end\n"
    "tool = echo; echo('last')",
]
PYTHON_SETUP = {"setup": "seen = []\ndef scale(n): return 10 * n"}
LUA_SETUP = {"setup": "seen = {}\nfunction scale(n) return 10 * n end"}
ARCHIVED = {
    "python": Archived("python", PYTHON, PYTHON_SETUP),
    "lua": Archived("lua", LUA, LUA_SETUP),
    "python-paused": Archived(
        "python",
        [*PYTHON, "x = [count(), random.randrange(100)]\nprint(x)\necho(x)\n[*x, ask(5)]"],
        PYTHON_SETUP,
    ),
    "lua-paused": Archived(
        "lua",
        [*LUA, "x = {count(), math.random(100)}\nprint(x)\necho(x)\nreturn {x[1], x[2], ask(5)}"],
        LUA_SETUP,
    ),
    "dataframes": Archived(
        "python",
        ["import pandas as pd\ndf = pd.DataFrame({'a': [1, 2], 'b': ['x', None]})\nf = df.a.sum"],
        {"dataframes": True},
    ),
    "unrepeatable": Archived(
        "python",
        [
            "import sqlite3\nf = lambda: 1\n"
            "drawn = sqlite3.connect(':memory:').execute('select random()').fetchall()\n"
            "open('a', 'w').write(repr(drawn))",
            "ask(1)",
        ],
    ),
}


async def write(folder):
    folder.mkdir(parents=True)
    for name, (language, snippets, options) in ARCHIVED.items():
        async with Sessions(language) as sessions:
            session = sessions.new(files={"a": b"0"}, **options)
            session.add_inputs(pack_inputs({"given": 100}))
            for snippet in snippets:
                with suppress(Suspended):
                    assert (await session.run(snippet, Recorder())).error is None
            session.add_inputs(pack_inputs({"late": 7}))
            (folder / name).write_bytes(await session.dump())


if __name__ == "__main__":
    anyio.run(write, Path(sys.argv[1]))
