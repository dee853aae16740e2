"""Timing contenders against each other, interleaved so that they share the machine's moods."""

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
    """Every contender gives one figure a call. Each is called once first, to warm it up."""
    samples = {name: Sample([], unit) for name in contenders}
    for contender in contenders.values():
        await contender()
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].values += [await contender() for _ in range(each)]
    return samples


def report(title, samples, *, times=None, of=None, at_most=None):
    """A target is `times[name]` the median of `of`, or `at_most[name]` in the sample's unit."""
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
    """A fast wrong answer counts for nothing."""
    assert actual == expected, actual
