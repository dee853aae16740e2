"""Times what snippets often do, and the sandbox has to intercept, against the plain language."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from lupa.lua54 import LuaRuntime

from sandbox import Sandbox
from sandbox.embedding import cut
from tests.benchmarks.harness import benchmark, race, report, same

PRINTING = """
for i in range(n):
    print(f"row {i} is done")
answer = i + 1
"""
CLOCK = """
import time
began = time.time()
for i in range(n):
    now = time.time()
answer = i + 1 if now > began else None
"""
WRITING = """
with open("log.txt", "w") as file:
    for i in range(n):
        file.write(f"{i}\\n")
        file.flush()
answer = i + 1
"""
# CPython times itself, so that its start is left out. It prints to a pipe, which it buffers.
IN_CPYTHON = """
import sys, time
n, started = {}, time.perf_counter()
{}
sys.stdout.flush()
print(answer, time.perf_counter() - started, file=sys.stderr)
"""


async def against_cpython(title, code, size, *, output=lambda n: "", log=None):
    async def in_cpython(n, printed, written):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-I", "-S", "-c", IN_CPYTHON.format(n, code)]
            done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
            same(Path(folder, "log.txt").read_bytes() if log else None, written)
        answer, seconds = done.stderr.split()
        same((int(answer), done.stdout), (n, printed))
        return 1000 * float(seconds)

    async def in_sandbox(n, printed, written):
        async with Sandbox("python", files={} if log else None) as box:
            await box.run("import time")
            started = time.perf_counter()
            result = await box.run(code + "answer", inputs={"n": n})
            seconds = time.perf_counter() - started
        same((result.value, result.files.get("log.txt")), (n, written))
        same(cut(result.output, 100_000), cut(printed, 100_000))
        return 1000 * seconds

    for n, rounds in ((size, 7), (10 * size, 3)):
        expected = n, output(n), log and log(n)
        contenders = {"CPython": in_cpython, "python": in_sandbox}
        contenders = {name: partial(each, *expected) for name, each in contenders.items()}
        samples = await race(contenders, rounds=rounds)
        report(title.format(n), samples, times={"python": 3}, of="CPython")


@benchmark
async def printing():
    def output(n):
        return "".join(f"row {i} is done\n" for i in range(n))

    await against_cpython("Printing {:,} lines", PRINTING, 50_000, output=output)


@benchmark
async def clock_readings():
    await against_cpython("Calling time.time() {:,} times", CLOCK, 100_000)


@benchmark
async def flushed_writes():
    def log(n):
        return "".join(f"{i}\n" for i in range(n)).encode()

    await against_cpython("Writing and flushing {:,} lines", WRITING, 20_000, log=log)


RECORDS = """
local rows, total = {}, 0
for i = 1, n do rows[i] = {id = i, score = 1, rank = 2, age = 3} end
local started = os.clock()
for i = 1, n do
  for key, value in pairs(rows[i]) do total = total + value end
end
return {total - 6 * n, os.clock() - started}
"""
OVER_A_MAP = """
local map, total = {}, 0
for i = 1, n do map["key" .. i] = i end
local started = os.clock()
for pass = 1, 10 do
  for key, value in %s do total = total + value end
end
return {total // 10, os.clock() - started}
"""
TRAVERSALS = {
    "pairs over each of {:,} records of four fields": (RECORDS, 20_000),
    "pairs over a map of {:,} keys, ten times": (OVER_A_MAP % "pairs(map)", 10_000),
    "next over a map of {:,} keys, ten times": (OVER_A_MAP % "next, map", 10_000),
}


@benchmark
async def lua_traversals():
    """Each snippet times its own loops in CPU time, which leaves out building the tables."""

    async def in_plain_lua(code, n):
        return checked(n, *LuaRuntime().execute(f"n = {n} {code}").values())

    async def in_sandbox(code, n):
        async with Sandbox("lua") as box:
            return checked(n, *(await box.run(code, inputs={"n": n})).value)

    def checked(n, total, seconds):
        same(total, n * (n + 1) // 2)
        return 1000 * seconds

    for title, (code, size) in TRAVERSALS.items():
        for n, rounds in ((size, 7), (10 * size, 3)):
            contenders = {"plain Lua": in_plain_lua, "lua": in_sandbox}
            contenders = {name: partial(each, code, n) for name, each in contenders.items()}
            samples = await race(contenders, rounds=rounds)
            report(title.format(n), samples, times={"lua": 2}, of="plain Lua")
