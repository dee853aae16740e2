"""The agents and the data in the archived stores in `formats`. Those files never change.

`python -m tests.store.archive` writes the archived store for a new format.
"""

import importlib
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import anyio
from pydantic_ai.messages import BinaryContent

from orchestrator import Agent, Budget, Config, Orchestrator, RateLimit, delegation, needs_approval
from orchestrator._store.format import VERSIONS
from orchestrator.testing import ScriptedModel, code
from tests import servers
from tests.store.helpers import child
from tests.temporal.fleet import workers_on

FORMATS = Path(__file__).with_name("formats")
IMAGE = BinaryContent(bytes(range(256)), media_type="image/png")
ONCE_EVER = RateLimit(key="archive", window=1e10, max_agents=1)

LUA = """
data = {1, 2.5, "☃", true, false, json.null, {key = "\\255"}}
alias, map, ring = data, json.decode("{}"), {}
ring.next = ring
tool, named = charge, Counter
id = AgentTool.start_link(Counter).value
outcome = AgentTool.call(id, "One.")
function lost() end
"""
PYTHON_IMPORTS = """
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from uuid import UUID
from zoneinfo import ZoneInfo
"""
PYTHON_DATA = """[
    None, True, 2**70, 2.5, "☃", b"\\xff", "long " * 50, (1,), {2}, frozenset({3}), {(4,): [5]},
    Decimal("1.10"), UUID(int=6), Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1]),
    deque([1], 3), bytearray(b"a"), 1 + 2j, range(1, 9, 2), Fraction(1, 3), date(2020, 2, 29),
    timedelta(1, 2, 3), time(1, 2, fold=1, tzinfo=timezone(timedelta(hours=1), "One")),
    datetime(2020, 1, 2, 3, tzinfo=ZoneInfo("Europe/Paris")),
]"""


def charge(amount: int):
    return "receipt 17"


def count_turns(request):
    return f"turn {len(request.messages) // 2 + 1}"


class Counter(Agent):
    """Counts its turns."""

    config = Config(model=ScriptedModel(count_turns, repeat=True, tokens=(4, 1)))


class LuaKeeper(Agent):
    """Keeps things."""

    tools = [charge]
    agents = [Counter]
    config = Config(model=ScriptedModel(code(LUA), "Kept.", tokens=(8, 2)))


class Mirror(Agent):
    """Gives its task back."""

    @delegation
    def add(self, a: int, b: int):
        """Add."""
        return a + b

    async def handle(self, task):
        return task


class PythonKeeper(Agent):
    """Keeps things."""

    agents = [Mirror]
    config = Config(language="python", binding_scope="conversation")


class RowKeeper(Agent):
    """Has a large variable, and a small one that refers into it."""

    config = Config(binding_scope="conversation")


ROWS = {
    "lua": "rows = {} for i = 1, 500 do rows[i] = {id = i, half = i / 2, tags = {'t' .. i}} end\n"
    "tags = {[true] = rows[7].tags, first = {id = 0}}",
    "python": "rows = [{'id': i, 'half': i / 2, 'tags': [f't{i}']} for i in range(1, 501)]\n"
    "tags = {True: rows[6]['tags'], 'first': {'id': 0}}",
}


class Holder(Agent):
    """Is given inputs and files."""

    config = Config(model=ScriptedModel())


class Shop(Agent):
    """Is killed at work."""

    tools = [charge]
    config = Config(model=ScriptedModel(code("charge(5); hang()")))


class Payer(Agent):
    """Waits for approval."""

    tools = [needs_approval(charge)]
    config = Config(model=ScriptedModel(code("finish(charge(5))")))


class Manager(Agent):
    """Has a sub-agent that waits for approval."""

    agents = [Mirror, Payer]


PAUSING = {
    "lua": "function f(r) return r.value end local t = os.time() + math.random()\n"
    "return {AgentTool.call(Mirror, t).value == t, f(AgentTool.parallel{{Mirror, 1}, {Payer, 2}})}",
    "python": "import time, uuid\nt = [time.time(), uuid.uuid4().hex]\n"
    "[AgentTool.call(Mirror, t).value == t, AgentTool.parallel([(Mirror, 1), (Payer, 2)]).value]",
}


async def get_stuck(pipe, store):
    async def hang():
        pipe.send("stuck")
        await anyio.sleep_forever()

    Shop.tools.append(hang)
    async with Orchestrator(store=store) as orc:
        await orc.execute(Shop, "Sell.")


async def fill(store, temporal):
    async with Orchestrator(store=store, temporal=temporal) as orc:
        budget = Budget(max_tokens=40, rates={"input": 1, "output": 2})
        chat = await orc.start(
            LuaKeeper, binding_scope="conversation", budget=budget, labels={"tenant": "acme"}
        )
        (await chat.call(["Keep this.", IMAGE])).unwrap()
        (await chat.eval("return record", inputs={"record": {"gone": None}})).unwrap()
        script = f"{PYTHON_IMPORTS}data = alias = {PYTHON_DATA}\n"
        script += (
            "outcome = AgentTool.call(Mirror, 1); adder = AgentTool.start_link(Mirror.add).value"
        )
        (await orc.eval(PythonKeeper, script)).unwrap()
        given = {"inputs": {"n": 7, "text": "x" * 1000}, "files": {"a.txt": b"given"}}
        await (await orc.start(Holder, **given)).stop()
        for language, script in ROWS.items():
            (await orc.eval(RowKeeper, script, language=language)).unwrap()
        for language, script in PAUSING.items():
            assert (await orc.eval(Manager, script, language=language)).pending
        with workers_on(temporal, store, "served", file=__file__):
            answered = await orc.submit(Mirror, {"a": b"\xff"}, queue="served")
            (await answered.result()).unwrap()
        await orc.submit(Counter, "Later.", queue="unserved", rate_limit=RateLimit(max_agents=5))
        await (await orc.start(Mirror, rate_limit=ONCE_EVER)).stop()
    # The child imports its function by name, which it could not do from `__main__`.
    with child(importlib.import_module("tests.store.archive").get_stuck, store) as process:
        process.pipe.recv()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, servers.temporal() as server:
        anyio.run(fill, f"sqlite:///{folder}/agents.db", server.address)
        with closing(sqlite3.connect(f"{folder}/agents.db")) as database:
            database.execute("VACUUM INTO ?", [str(FORMATS / f"{VERSIONS[-1]}.db")])
