"""Measures mounts: a lake of 1 GB, and a tree of 50,000 small files."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import psutil

from sandbox import Limits, Mount, Sandbox
from tests.benchmarks.harness import benchmark, met, race, report, same, timed

MB = 2**20
PARTS, ROWS = 8, 8_400_000
QUERY = "select count(*), sum(a), sum(b) from '{}/*.parquet'"
FILES = 50_000
SEARCH = """
import os
found = 0
for folder, _, names in os.walk(top):
    for name in names:
        with open(os.path.join(folder, name)) as file:
            found += 'needle' in file.read()
"""


async def first_result(files, **options):
    started = time.perf_counter()
    async with Sandbox("python", files=files, **options) as box:
        same((await box.run("1")).value, 1)
        return 1000 * (time.perf_counter() - started)


@benchmark
async def mounted_lake():
    import duckdb

    options = {"allow_imports": ["duckdb"], "limits": Limits(memory=1024 * MB)}
    with tempfile.TemporaryDirectory() as lake, duckdb.connect(config={"threads": 1}) as database:
        rows = f"select hash(range) a, hash(-range) b from range({ROWS})"
        database.sql(f"copy ({rows}) to '{lake}/0.parquet'")
        for part in range(1, PARTS):
            shutil.copy(f"{lake}/0.parquet", f"{lake}/{part}.parquet")
        size = sum(path.stat().st_size for path in Path(lake).iterdir())
        files, expected = {"lake": Mount(lake)}, [*database.sql(QUERY.format(lake)).fetchall()[0]]

        async def outside():
            same([*database.sql(QUERY.format(lake)).fetchall()[0]], expected)

        async def inside():
            code = "import duckdb; [*duckdb.sql(query).fetchall()[0]]"
            same((await box.run(code, inputs={"query": QUERY.format("lake")})).value, expected)

        before = psutil.Process().memory_info().rss
        async with Sandbox("python", files=files, **options) as box:
            await inside()
            growth = (psutil.Process().memory_info().rss - before) / MB
            samples = await race({"outside": timed(outside), "mounted": timed(inside)}, rounds=5)
        title = f"A duckdb query over {size / MB:,.0f} MB of Parquet, on one thread"
        report(title, samples, times={"mounted": 1.2}, of="outside")
        print(f"  The host grew by {growth:.1f} MB; target 50: {met(growth < 50)}")
        given = {"no mount": {}, "mounted": files}
        contenders = {name: partial(first_result, each, **options) for name, each in given.items()}
        samples = await race(contenders, rounds=5)
        target = round(samples["no mount"].median + 300)
        report("The first result", samples, at_most={"mounted": target})


@benchmark
async def mounted_tree():
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch, "tree")
        for n in range(FILES):
            (folder := top / f"package{n // 1000}/module{n // 50}").mkdir(0o755, True, True)
            (folder / f"file{n}.py").write_text("x = 1\n" * 150 + "needle" * (n % 100 == 0))
        mounts = {
            "read-only": Mount(top),
            "read-only, with exclude": Mount(top, exclude=[".git", ".env"]),
            "writable": Mount(top, writable=True),
        }
        await getting_ready(top, mounts)
        await working_beside(top, mounts)


async def getting_ready(top, mounts):
    async def copy():
        started = time.perf_counter()
        subprocess.run(["cp", "-r", top, top.with_name("copy")], check=True)
        taken = 1000 * (time.perf_counter() - started)
        shutil.rmtree(top.with_name("copy"))
        return taken

    async def after_a_flush(contender):
        os.sync()  # or each would pay for writing what the one before it left
        return await contender()

    ready = {name: partial(first_result, {"tree": mount}) for name, mount in mounts.items()}
    contenders = {name: partial(after_a_flush, c) for name, c in ({"cp -r": copy} | ready).items()}
    samples, targets = await race(contenders, rounds=3), dict.fromkeys(mounts, 2000)
    title = f"The first result beside {FILES:,} files"
    report(title, samples, times={"writable": 1.5}, of="cp -r", at_most=targets)


async def working_beside(top, mounts):
    async def search_outside():
        exec(SEARCH, names := {"top": top})
        same(names["found"], FILES // 100)

    async def search(box):
        same((await box.run(SEARCH + "found", inputs={"top": "tree"})).value, FILES // 100)

    async with AsyncExitStack() as stack:
        boxes = {
            name: await stack.enter_async_context(Sandbox("python", files={"tree": mount}))
            for name, mount in mounts.items()
        }
        searches = {name: timed(partial(search, box)) for name, box in boxes.items()}
        samples = await race({"CPython": timed(search_outside)} | searches, rounds=3)
        report("Searching them", samples, times=dict.fromkeys(mounts, 1.3), of="CPython")
        edit = await boxes["writable"].run("open('tree/new.py', 'w').close()")
        same(edit.files, {"tree/new.py": b""})
        trivial = {name: timed(partial(box.run, "1")) for name, box in boxes.items()}
        samples = await race(trivial, rounds=5, each=20)
        report("A snippet that touches no file", samples, at_most=dict.fromkeys(mounts, 2))
