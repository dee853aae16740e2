"""Compares whole turns with pydantic-ai-harness, whose snippets run on Monty.

Both sides have the same tools, and the same scripted model, which answers at once. Its last reply
repeats what it was told about its last snippet, so a turn's answer shows that the work was done.
Several turns are timed in a row, so each side pays for the sandboxes that it starts in advance.

The harness pins its own pydantic-ai, so it runs this module with the Python that `HARNESS_PYTHON`
names. That process times its own turns, and is idle during ours.
"""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from tests.benchmarks.harness import benchmark, race, report, timed

LANGUAGES = ("python", "lua")
INSTRUCTIONS = "Do the task."


async def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def double_sync(number: int) -> int:
    """Double a number."""
    return 2 * number


async def orders(count: int) -> list[dict]:
    """List the latest orders."""
    return _orders(count)


@cache
def _orders(count):
    return [
        {"id": i, "region": f"region {i % 7}", "amount": i % 100, "paid": i % 3 > 0}
        for i in range(count)
    ]


@dataclass
class Work:
    title: str
    size: int
    target: float
    turns: int
    """How many turns are timed together."""
    tool: Callable | None
    """Without one, the agent has a sub-agent."""
    snippets: dict[str, list[str]]
    """Each contender's snippets, in which SIZE stands for the size."""
    answer: Callable[[int], int]


def _calls(title, size, target, turns, tool):
    python = "total = 0\nfor i in range(SIZE):\n    total += {}(number=i + 21)\ntotal"
    lua = "local total = 0\nfor i = 0, SIZE - 1 do total = total + {}(i + 21) end\nreturn total"
    snippets = {
        "harness": [python.format(f"await {tool.__name__}")],
        "python": [python.format(tool.__name__)],
        "lua": [lua.format(tool.__name__)],
    }
    return Work(title, size, target, turns, tool, snippets, lambda n: n * (n + 41))


_ANALYSIS = [
    "totals = {}\nfor row in rows:\n    if row['paid']:\n"
    "        totals[row['region']] = totals.get(row['region'], 0) + row['amount']\nlen(totals)",
    "sum(totals.values()) + len([row for row in rows if row['amount'] > 90])",
]
WORK = {
    "one call": _calls("one snippet and one tool call", 1, 0.15, 10, double),
    "async": _calls("100 calls to an async tool", 100, 0.2, 3, double),
    "sync": _calls("100 calls to a sync tool", 100, 0.25, 3, double_sync),
    "rows": Work(
        "three snippets over 20,000 rows from a tool",
        20_000,
        0.25,
        2,
        orders,
        {
            "harness": ["rows = await orders(count=SIZE)\nlen(rows)", *_ANALYSIS],
            "python": ["rows = orders(count=SIZE)\nlen(rows)", *_ANALYSIS],
            "lua": [
                "rows = orders(SIZE)\nreturn #rows",
                "totals = {}\nfor _, row in ipairs(rows) do\n"
                "  if row.paid then totals[row.region] = (totals[row.region] or 0) + row.amount end"
                "\nend\nlocal count = 0\nfor _ in pairs(totals) do count = count + 1 end\n"
                "return count",
                "local sum = 0\nfor _, total in pairs(totals) do sum = sum + total end\n"
                "for _, row in ipairs(rows) do if row.amount > 90 then sum = sum + 1 end end\n"
                "return sum",
            ],
        },
        lambda n: sum(row["amount"] * row["paid"] + (row["amount"] > 90) for row in _orders(n)),
    ),
    "gather": Work(
        "a gather of 50 sub-agents",
        50,
        0.1,
        2,
        None,
        {
            "harness": [
                "import asyncio\n"
                "answers = await asyncio.gather(*[Echo(task=str(i)) for i in range(SIZE)])\n"
                "sum(int(answer) for answer in answers)"
            ],
            "python": [
                "answers = AgentTool.gather([(Echo, str(i)) for i in range(SIZE)])\n"
                "sum(int(answer.value) for answer in answers)"
            ],
            "lua": [
                "local tasks, sum = {}, 0\n"
                "for i = 1, SIZE do tasks[i] = {Echo, tostring(i - 1)} end\n"
                "for _, answer in ipairs(AgentTool.gather(tasks)) do\n"
                "  sum = sum + tonumber(answer.value)\nend\nreturn sum"
            ],
        },
        lambda n: sum(range(n)),
    ),
}


def scripted(snippets=(), tool="run_code"):
    """Make a model that writes each snippet, and then repeats the last thing that it was told."""
    from pydantic_ai import ModelResponse, RequestUsage, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    async def reply(messages, info):
        step = sum(isinstance(message, ModelResponse) for message in messages)
        if step < len(snippets):
            part = ToolCallPart(tool, {"code": snippets[step]})
        else:
            told = [p for p in messages[-1].parts if p.part_kind in ("tool-return", "user-prompt")]
            part = TextPart(str(told[0].content))
        return ModelResponse([part], usage=RequestUsage(input_tokens=100, output_tokens=10))

    return FunctionModel(reply)


def _snippets(work, contender, size):
    return [snippet.replace("SIZE", str(size)) for snippet in work.snippets[contender]]


def _timed_turns(take_turn, work, size, turns=None):
    expected, turns = str(work.answer(size)), turns or (work.turns if size == work.size else 1)

    async def take_turns():
        for _ in range(turns):
            answer = await take_turn()
            assert re.findall(r"\d+", answer) == [expected], answer

    return timed(take_turns, per=turns)


def ours(orc, language, work, size, turns=None):
    from orchestrator import Agent, Config

    class Echo(Agent):
        __doc__ = INSTRUCTIONS
        config = Config(model=scripted(), language=language)

    class Lead(Agent):
        __doc__ = INSTRUCTIONS
        config = Config(model=scripted(_snippets(work, language, size)), language=language)
        tools, agents = ([work.tool], []) if work.tool else ([], [Echo])

    async def take_turn():
        return (await orc.execute(Lead, "go")).unwrap()

    return _timed_turns(take_turn, work, size, turns)


@cache
def theirs(name, size):
    """The harness's defaults are kept, but for the limits that would stop the larger sizes."""
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai_harness import CodeMode, DynamicWorkflow

    work = WORK[name]
    if work.tool:
        tools, runs_code = [work.tool], "run_code"
        limits = {"max_suspensions": 10_000, "max_memory": 2**31}
        capability = CodeMode(max_tool_calls=1000, resource_limits=limits)
    else:
        tools, runs_code = [], "run_workflow"
        echo = Agent(scripted(), name="Echo", description=INSTRUCTIONS, instructions=INSTRUCTIONS)
        capability = DynamicWorkflow(agents=[echo], max_agent_calls=size)
    model = scripted(_snippets(work, "harness", size), runs_code)
    lead = Agent(model, instructions=INSTRUCTIONS, tools=tools, capabilities=[capability])

    async def take_turn():
        return (await lead.run("go", usage_limits=UsageLimits(request_limit=None))).output

    return _timed_turns(take_turn, work, size)


async def _time_turns_on_request():
    """Read a name and a size from each line of input, and print the time of such a turn."""
    for line in sys.stdin:
        name, size = line.split(",")
        print(await theirs(name, int(size))(), flush=True)


@benchmark
async def whole_turns():
    import pytest

    from orchestrator import Orchestrator

    if not (python := os.environ.get("HARNESS_PYTHON")):
        pytest.skip("HARNESS_PYTHON must name a Python that has pydantic-ai-harness")
    command = [python, "-m", __name__]
    async with await anyio.open_process(command, stderr=None) as peer, Orchestrator() as orc:
        replies = BufferedByteReceiveStream(peer.stdout)

        async def ask_peer(name, size):
            await peer.stdin.send(f"{name},{size}\n".encode())
            return float(await replies.receive_until(b"\n", 100))

        for name, work in WORK.items():
            for size, rounds in (work.size, 15), (10 * work.size, 5):
                contenders = {"harness": partial(ask_peer, name, size)}
                contenders |= {language: ours(orc, language, work, size) for language in LANGUAGES}
                samples = await race(contenders, rounds=rounds)
                targets = dict.fromkeys(LANGUAGES, work.target)
                larger = "" if size == work.size else ", at ten times that size"
                report(f"A turn with {work.title}{larger}", samples, times=targets, of="harness")


if __name__ == "__main__":
    anyio.run(_time_turns_on_request)
    os._exit(0)  # a thread of the peer's can abort Python's usual exit
