"""Times contenders in alternation, so that changes in the machine's load affect them equally."""

import statistics
import time
from dataclasses import dataclass

import anyio

BENCHMARKS = {}


def benchmark(function):
    BENCHMARKS[function.__name__] = function
    return function


@dataclass
class Sample:
    values: list
    unit: str = "ms"

    @property
    def median(self):
        return statistics.median(self.values)

    def __str__(self):
        low, _, high = statistics.quantiles(self.values, method="inclusive")
        return f"{self.median:.4g} {self.unit} ({low:.3g} to {high:.3g})"


def timed(work, *, per=1, pause=0):
    """A contender that times `work`, which does `per` operations, after an untimed pause."""

    async def contender():
        if pause:
            await anyio.sleep(pause)
        started = time.perf_counter()
        await work()
        return 1000 * (time.perf_counter() - started) / per

    return contender


async def race(contenders, *, rounds, each=1, unit="ms"):
    """Call the contenders in turn, and collect the one figure that each call returns.

    Each is called once beforehand, to warm it up.
    """
    samples = {name: Sample([], unit) for name in contenders}
    for contender in contenders.values():
        await contender()
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].values += [await contender() for _ in range(each)]
    return samples


def report(title, samples, *, times=None, of=None, at_most=None):
    """Print the samples, and whether each met its target.

    `times[name]` is a target as a multiple of the median of the sample named `of`. `at_most[name]`
    is a target in the sample's own unit.
    """
    print(f"\n{title}")
    for name, sample in samples.items():
        verdict = ""
        if name in (times or {}):
            ratio = sample.median / samples[of].median
            verdict = f"{ratio:.2f}x {of}; target {times[name]}x: {met(ratio <= times[name])}"
        elif name in (at_most or {}):
            verdict = f"target {at_most[name]}: {met(sample.median <= at_most[name])}"
        print(f"  {name:28}{sample!s:36}{verdict}", flush=True)


def met(condition):
    return "met" if condition else "MISSED"


def same(actual, expected):
    """Check a contender's answer, because the time of a wrong answer means nothing."""
    assert actual == expected, actual
