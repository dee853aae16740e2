"""Measures what keeping a sandbox's log costs, and how long a replay takes."""

import itertools
import time
from contextlib import suppress
from functools import partial

from sandbox import Sandbox
from sandbox.embedding import Suspended
from tests.benchmarks.harness import benchmark, race, report, same, timed
from tests.benchmarks.sandboxes import LANGUAGES, echo
from tests.recording import Recorder, Sessions, state_of

CALLS = {
    "lua": "local n = 0; for i = 0, {last} do n = n + echo(i) end; return n",
    "python": "n = 0\nfor i in range({last} + 1): n += echo(i)\nn",
}


def nothing(*_):
    pass


class NoLog:
    """Takes the place of a session's log. No option turns the log off."""

    problem = unfinished = None
    runs = 0
    count_in = begin_run = called = answered = read = end_run = release = nothing


async def with_and_without_a_log(title, work, **options):
    for language in LANGUAGES:
        async with Sandbox(language, functions={"echo": echo}) as box:
            await box.run("1")
            # One guest serves both, because two processes can differ by more than the log costs.
            guest = box._session._guest
            logs = {"with the log": guest.log, "without": NoLog()}

            async def contender(log, box=box, guest=guest, language=language):
                guest.log = log
                return await work(box, language)()

            contenders = {name: partial(contender, log) for name, log in logs.items()}
            samples = await race(contenders, **options)
        report(f"{title} in {language}", samples, times={"with the log": 1.1}, of="without")


@benchmark
async def log():
    numbers = itertools.count()

    async def trivial(box):
        n = next(numbers)
        same((await box.run(f"{n} + 1")).value, n + 1)

    async def calls(box, language):
        same((await box.run(CALLS[language].format(last=499))).value, sum(range(500)))

    await with_and_without_a_log(
        "A trivial snippet", lambda box, _: timed(partial(trivial, box)), rounds=200, each=20
    )
    await with_and_without_a_log(
        "A host call",
        lambda box, language: timed(partial(calls, box, language), per=500),
        rounds=40,
    )


@benchmark
async def replay():
    async def resume(language, state):
        async with Sessions(language) as sessions:
            started = time.perf_counter()
            same((await sessions.new(**state).continue_run(Recorder())).value, sum(range(1000)))
            return 1000 * (time.perf_counter() - started)

    contenders = {}
    for language in LANGUAGES:
        code = CALLS[language].format(last=999).replace("return n", "return ask(n)")
        async with Sessions(language) as sessions:
            with suppress(Suspended):
                await (session := sessions.new()).run(code.replace("\nn", "\nask(n)"), Recorder())
            contenders[language] = partial(resume, language, state_of(session))
    samples = await race(contenders, rounds=21)
    report("A replay of 1,000 calls", samples, at_most=dict.fromkeys(samples, 100))
