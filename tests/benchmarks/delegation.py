"""Compares the cost of delegation with pydantic-ai and smolagents.

Every model is scripted and answers at once.
"""

import itertools
import time
from functools import partial

import anyio

from orchestrator import Context, Orchestrator
from orchestrator.testing import code
from sandbox import Limits, Sandbox
from tests.agents import agent
from tests.benchmarks.harness import benchmark, race, report, same, timed
from tests.processes import SPIN, alive, guests

CALLS = 50


def delegating(orc, Child):
    """A contender that times a whole call to `Child`, from inside a snippet and back to it."""
    script = f"local n = 0; for i = 1, {CALLS} do n = n + AgentTool.call(Child, 'go').value end\nn"

    async def work():
        same((await orc.eval(agent(agents=[Child]), script)).unwrap(), CALLS * 2)

    return timed(work, per=CALLS)


@benchmark
async def answer_at_once():
    import pydantic_ai
    from pydantic_ai.models.function import FunctionModel

    async def answer(messages, info):
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart("2")])

    peer = pydantic_ai.Agent(FunctionModel(answer), instructions="You are Child.")
    Child = agent("Child")
    Child.config = Child.config.model_copy(update={"model": FunctionModel(answer)})

    async def run_peer():
        for _ in range(CALLS):
            same((await peer.run("go")).output, "2")

    async with Orchestrator() as orc:
        contenders = {"pydantic-ai": timed(run_peer, per=CALLS), "ours": delegating(orc, Child)}
        samples = await race(contenders, rounds=15)
    report(
        "Delegating to an agent that answers at once",
        samples,
        times={"ours": 0.2},
        of="pydantic-ai",
    )


@benchmark
async def one_snippet():
    import smolagents

    class Scripted(smolagents.Model):
        def generate(self, messages, **options):
            return smolagents.ChatMessage("assistant", "<code>\nfinal_answer(1 + 1)\n</code>")

    peer = smolagents.CodeAgent(
        [], Scripted(), name="child", description="Adds.", verbosity_level=-1
    )

    async def run_peer():
        for _ in range(CALLS):
            assert peer("go").endswith("2")  # the call that a manager makes to a managed agent

    async with Orchestrator() as orc:
        contenders = {"smolagents": timed(run_peer, per=CALLS)}
        for language in SPIN:
            Child = agent("Child", code("finish(1 + 1)"), language=language)
            contenders[language] = delegating(orc, Child)
        samples = await race(contenders, rounds=11)
    targets = dict.fromkeys(SPIN, 0.5)
    report("Delegating to an agent that runs one snippet", samples, times=targets, of="smolagents")


@benchmark
async def deadline():
    async def tree(language):
        deadlines, arrivals, processes, go = [], itertools.count(1), [], anyio.Event()

        async def arrive(context: Context):
            deadlines.append(context.deadline)
            if next(arrivals) == 100:
                processes.extend(guests())
                go.set()
            await go.wait()

        fan_out = "t = {}; for i = 1, 10 do t[i] = {%s, 'go'} end; AgentTool.parallel(t)"
        Leaf = agent("Leaf", code("arrive()\n" + SPIN[language]), tools=[arrive], language=language)
        Middle = agent("Middle", code(fan_out % "Leaf"), agents=[Leaf])
        outcome = await orc.eval(agent(agents=[Middle]), fan_out % "Middle", sandbox_timeout=2)
        late = time.monotonic() - min(deadlines)
        same(
            (outcome.reason.error, len(processes), any(map(alive, processes))),
            ("timeout", 111, False),
        )
        return 1000 * late

    async def single(language):
        async with Sandbox(language, limits=Limits(timeout=0.1)) as box:
            started = time.monotonic()
            same((await box.run(SPIN[language])).error.kind, "timeout")
            return 1000 * (time.monotonic() - started - 0.1)

    async with Orchestrator() as orc:
        trees = await race({f"111 agents, {n}": partial(tree, n) for n in SPIN}, rounds=5)
    singles = await race({f"one sandbox, {n}": partial(single, n) for n in SPIN}, rounds=11)
    targets = dict.fromkeys(trees, 150) | dict.fromkeys(singles, 20)
    report("From the deadline until every process is gone", trees | singles, at_most=targets)
