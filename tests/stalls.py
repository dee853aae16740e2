"""Snippets that would stall the host's event loop, and ways to measure its rounds."""

import gc
import os
import re
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import anyio
from pydantic import BaseModel, ConfigDict, Field

from orchestrator import Agent, delegation
from orchestrator.testing import code
from tests.agents import Echo, agent


class Left(BaseModel):
    kids: list["Left | Right"]
    left: int


class Right(BaseModel):
    kids: list["Left | Right"]
    right: int


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Record(BaseModel):
    id: int
    name: str = Field(alias="fullName")
    tags: dict[str, int]


def taking(hint, source, expected):
    """A tenant whose tool `take` has this hint. `expected` is part of what its model is told."""

    def take(value: hint):
        return "taken"

    return lambda: agent("Tenant", code(source), "done", tools=[take]), expected


def returning(schema, source, expected):
    return lambda: agent("Tenant", code(source), code("1"), returns=schema), expected


def delegating(sub_agent, source, expected):
    return lambda: agent("Tenant", code(source), "done", agents=[sub_agent()]), expected


class Summer(Agent):
    """Sums."""

    @delegation()
    def total(self, numbers: list[int]) -> int:
        """Sum numbers."""
        return len(numbers)

    async def handle(self, task):
        return task


def echo(value):
    return value


def records(rows: list[Record]) -> list[Record]:
    return rows


def calling(tool, source, expected):
    return lambda: agent("Tenant", code(source), "done", tools=[tool]), expected


TREE = "t = {'kids': []}\nfor i in range(45): t = {'kids': [t]}\n"
COLLIDING = "[(2**61 - 1) * (i + 16) for i in range(30_000)]"
ROWS = "[{'id': i, 'fullName': 'x', 'tags': []} for i in range(100_000)]"
SLOW_PATTERN, NEAR_MISS = r"^(\w+\s?)*$", "'a' * 60 + '!'"
KIDS = {"properties": {"kids": {"items": {"$ref": "#"}}}}
RECORD = {"type": "object", "properties": {"tags": {"type": "object"}}}

# Each entry has a function that makes the tenant, whose code is Python, and what its model is told.
TENANTS = {
    "wrong items": taking(list[int], "take(['x'] * 1_000_000)", "value.0: Input should be"),
    "a huge decimal": taking(Decimal, "take(1 << 2_000_000)", "4,200 digits"),
    "a huge fraction": taking(Fraction, "take('1e999999999')", "exponent"),
    "colliding integers": taking(set[int], f"take({COLLIDING})", "the same hash"),
    "colliding keys": taking(
        dict[UUID, int], f"take({{'%032x' % n: 1 for n in {COLLIDING}}})", "the same hash"
    ),
    "a recursive union": taking(Left, f"{TREE}take(t)", "timeout"),
    "undeclared keys": taking(Closed, "take({str(i): 1 for i in range(300_000)})", "10,000 keys"),
    "a huge tag": taking(
        Annotated[Cat | Dog, Field(discriminator="kind")],
        "take({'kind': [1.5] * 1_000_000})",
        "at most 10,000 characters",
    ),
    "a backtracking pattern": taking(
        Annotated[str, Field(pattern=re.compile(r"^(a|aa)+$"))], f"take({NEAR_MISS})", "too long"
    ),
    "many arguments": calling(max, "max(*range(1_000_000))", "10,000 arguments"),
    "many lists": calling(echo, "len(echo([[]] * 1_000_000))", "Value: 1000000"),
    "many valid records": calling(records, f"len(records({ROWS}))", "Value: 100000"),
    "one huge integer among many": calling(echo, "len(echo([2**70] + [1] * 10**6))", "1000001"),
    "unique items": returning(
        {"type": "array", "uniqueItems": True},
        f"finish({COLLIDING} + [{{'id': i % 2500}} for i in range(2501)])",
        "non-unique",
    ),
    "a schema's pattern": returning({"pattern": SLOW_PATTERN}, f"finish({NEAR_MISS})", "not match"),
    "a pattern for keys": returning(
        {"patternProperties": {SLOW_PATTERN: {}}, "additionalProperties": False},
        f"finish({{{NEAR_MISS}: 1}})",
        "was unexpected",
    ),
    "a schema's wrong items": returning(
        {"anyOf": [{"type": "null"}, {"type": "array", "items": {"type": "integer"}}]},
        "finish([1.5] * 500_000)",
        "not valid under any",
    ),
    "a recursive schema": returning(
        {"anyOf": [KIDS | {"required": ["a"]}, KIDS | {"required": ["b"]}]},
        f"{TREE}finish(t)",
        "took longer than",
    ),
    "a contract's arguments": delegating(
        lambda: Summer, "Summer.total([1] * 1_000_000).value", "Value: 1000000"
    ),
    "a large result": delegating(
        lambda: Echo, "len(AgentTool.gather([(Echo, [1] * 500_000)])[0].value)", "Value: 500000"
    ),
    "a large task for a model": delegating(
        lambda: agent("Reader", "read"), "AgentTool.call(Reader, [1] * 500_000).value", "read"
    ),
    "a huge integer as the value": calling(echo, "x = echo(1 << 100_000_000)\nx", "an integer of"),
    "backticks": (lambda: agent("Tenant", "`" * 200_000, protocol="text"), None),
}
ENDLESS = {"a recursive union", "a recursive schema"}

LONGEST_STALL = 0.25
"""The seconds for which one tenant may delay the event loop, at the default limits."""
MOST_CALLS, MOST_OBJECTS = 1_250_000, 500_000
"""About what fits in that time, at 5 million calls or 2 million validated objects a second."""


@asynccontextmanager
async def lags(clock=time.perf_counter):
    """Collect how far a clock or a counter moves from each round of the event loop to the next."""
    found = []

    async def tick():
        now = clock()
        while True:
            try:
                await anyio.sleep(0.001)
            finally:
                before, now = now, clock()
                found.append(now - before)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tick)
        await anyio.sleep(0)
        yield found
        tasks.cancel_scope.cancel()


@asynccontextmanager
async def no_stall():
    """Fail if one round of the loop takes 250 ms. CPU time keeps other processes out of it."""
    with _without_collections():
        async with lags(time.thread_time) as found:
            yield
    assert max(found) < LONGEST_STALL, f"one round of the loop took {max(found):.3f} s of CPU time"


@asynccontextmanager
async def bounded_work():
    """Fail if one round of the loop does more work than fits in 250 ms.

    Work is counted, because a busy neighbouring core can double even the CPU time of a step. Calls
    stand for Python's work, and new objects for native work such as pydantic's. The benchmark
    `stalls` sets `TIME_STALLS`, and the same block is then timed.
    """
    if report := os.environ.get("TIME_STALLS"):
        with _without_collections():
            async with lags(time.thread_time) as found:
                yield
        with Path(report).open("a") as file:
            print(max(found), os.environ["PYTEST_CURRENT_TEST"], file=file)
        return
    events = 0

    def count(frame, event, argument):
        nonlocal events
        events += 1

    with _without_collections():
        async with lags(lambda: events // 2) as calls, lags(sys.getallocatedblocks) as objects:
            sys.setprofile(count)  # it is told of each call, and of each return
            try:
                yield
            finally:
                sys.setprofile(None)
    assert max(calls) < MOST_CALLS, f"one round of the loop made {max(calls):,} calls"
    assert max(objects) < MOST_OBJECTS, f"one round of the loop made {max(objects):,} objects"


@contextmanager
def _without_collections():
    """A collection's length depends on what other tests have left."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
