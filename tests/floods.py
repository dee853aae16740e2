"""Snippets that would fill the host's memory. `python -m tests.floods NAME` runs one.

It prints how many megabytes the host's peak memory grew by, under the default limits.
"""

import re
import sys
from pathlib import Path

import anyio
from pydantic import BaseModel

from orchestrator import Agent, Config, Orchestrator
from orchestrator.testing import ScriptedModel, code


class Forgetful(ScriptedModel):
    """Keeps none of its requests, which would otherwise hold every history."""

    async def request(self, *arguments):
        try:
            return await super().request(*arguments)
        finally:
            self.requests.clear()


def modelled(name, *replies, agents=(), tools=()):
    config = Config(model=Forgetful(*replies, repeat=True), max_retries=0)
    members = {"__doc__": "Helps.", "config": config, "agents": list(agents), "tools": list(tools)}
    return type(name, (Agent,), members)


class Stuck(Agent):
    """Never answers."""

    async def handle(self, task):
        await anyio.sleep_forever()


class Options(BaseModel):
    a: int = 0


async def hold(rows: list[Options], text: str = ""):
    await anyio.sleep(3)


BIG = "local s = ('x'):rep(20e6) "
WIDE = "local s = ('x'):rep(20e6) .. '\\u{1F600}' "
RECORDS = "local t, r = {}, {a = 1} for i = 1, 3e5 do t[i] = r end "


def thirty_times(value, agent, verb):
    start = f"local id = AgentTool.start_link({agent}).value"
    return f"{value}{start} for i = 1, 30 do pcall(AgentTool.{verb}, id, s) end"


def gathering(agent, count):
    tasks = f"local t = {{}} for i = 1, {count} do t[i] = {{{agent}, 'go'}} end"
    return f"{tasks} pcall(AgentTool.gather, t)"


class Lead(Agent):
    """Floods the host."""

    agents = [
        Stuck,
        modelled("Reader", "read"),
        modelled("Printer", *[code("print(('x'):rep(2^20))")] * 9, "done"),
        modelled("Sender", code(f"{BIG}finish(s)")),
        modelled("Validator", code(f"{RECORDS}pcall(hold, t)"), "done", tools=[hold]),
    ]


FLOODS = {
    "casts": thirty_times(BIG, "Stuck", "cast"),
    "wide casts": thirty_times(WIDE, "Stuck", "cast"),
    "history": thirty_times(BIG, "Reader", "call"),
    "escapes": thirty_times("local s = {('\\0'):rep(20e6)} ", "Reader", "call"),
    "output": gathering("Printer", 100),
    "results": gathering("Sender", 60),
    "records": gathering("Validator", 10),
    "refused calls": gathering("Reader", 100_000),
}


def peak_mb():
    # getrusage would give the peak of the process that started this one, if that were higher.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


async def growth(name):
    async with Orchestrator() as orc:
        (await orc.eval(Lead, "AgentTool.call(Reader, 'warm up')")).unwrap()
        before = peak_mb()
        (await orc.eval(Lead, FLOODS[name])).unwrap()
        return peak_mb() - before


if __name__ == "__main__":
    print(round(anyio.run(growth, sys.argv[1])))
