"""Each program of async_programs.txt prints, raises and records what it does in plain CPython.

A program calls each of the host's functions by two names. In a sandbox they are the same function.
In CPython, `fetch` is async and `plain_fetch` is sync.
"""

import ast
import asyncio
import inspect
import io
import re
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from sandbox import Limits, Sandbox
from sandbox.embedding import CallFailed, Suspended
from tests.recording import Recorder, Sessions

PREAMBLE = """\
import asyncio, threading, time
from concurrent.futures import ThreadPoolExecutor
ITEMS = ["a", "bb", "ccc", "dddd"]
"""
_, *_parts = re.split(
    r"^## (.*)\n", Path(__file__).with_name("async_programs.txt").read_text(), flags=re.MULTILINE
)
PROGRAMS = {name: PREAMBLE + code for name, code in zip(_parts[::2], _parts[1::2], strict=True)}


class Host:
    def __init__(self):
        self.recorded = []
        self._events = defaultdict(asyncio.Event)
        own = {f.__name__: f for f in (self.fetch, self.record, self.signal, self.after, self.hang)}
        self.functions = own | {f"plain_{name}": function for name, function in own.items()}

    async def fetch(self, item):
        if item == "bad":
            raise ValueError("no such item")
        return len(item)

    async def record(self, effect):
        self.recorded.append(effect)
        return effect

    async def signal(self, event):
        self._events[event].set()
        return event

    async def after(self, event, value):
        await self._events[event].wait()
        return value

    async def hang(self):
        await asyncio.Event().wait()


def parallel_map(function, items):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))


async def in_cpython(code):
    """Run the program in a thread. The host's functions run on this loop, as for a sandbox."""
    host, output, loop = Host(), io.StringIO(), asyncio.get_running_loop()

    def plain(function, *args):
        return asyncio.run_coroutine_threadsafe(function(*args), loop).result(20)

    async def awaited(function, *args):
        call = asyncio.run_coroutine_threadsafe(function(*args), loop)
        try:
            await asyncio.sleep(0)  # a real call always suspends, however soon it is answered
            return await asyncio.wrap_future(call)
        finally:
            call.cancel()

    names = {"print": partial(print, file=output), "parallel_map": parallel_map}
    for name, function in host.functions.items():
        names[name] = partial(plain if name.startswith("plain_") else awaited, function)

    def run():
        try:
            result = eval(compile(code, "<test>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
            if inspect.iscoroutine(result):
                asyncio.run(result)
        except Exception as error:
            return f"{type(error).__name__}: {error}".removesuffix(": ")

    with warnings.catch_warnings(action="ignore"):
        error = await asyncio.to_thread(run)
    # Otherwise a misspelt program would fail alike on both sides, and compare nothing.
    assert error in (None, "TimeoutError", "ValueError: no such item")
    return output.getvalue(), error, host.recorded


class Handler(Recorder):
    async def call(self, call):
        try:
            return await super().call(call)
        except ValueError as error:
            raise CallFailed(error) from None


def first_line(error):
    return error and error.message.splitlines()[0]


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_program_does_what_it_does_in_cpython(name):
    host = Host()
    async with Sandbox("python", functions=host.functions, limits=Limits(timeout=20)) as box:
        result = await box.run(PROGRAMS[name])
    outcome = result.output, first_line(result.error), host.recorded
    assert outcome == await in_cpython(PROGRAMS[name])


@pytest.mark.parametrize("name", list(PROGRAMS)[::3])
async def test_it_does_the_same_when_it_is_paused_and_replayed_in_a_new_guest(name):
    body = "".join(f"    {line}\n" for line in PROGRAMS[name].splitlines())
    host = Host()
    async with Sessions("python") as sessions:
        session = sessions.new()
        with pytest.raises(Suspended) as paused:
            await session.run(f"try:\n{body}finally:\n    ask(1)", Handler(**host.functions))
        result = await sessions.copy(session).continue_run(Handler(**host.functions))
    outcome = paused.value.output + result.output, first_line(result.error), host.recorded
    assert outcome == await in_cpython(PROGRAMS[name])
