"""Benchmarks of a store that many tenants have filled."""

import time
from functools import partial

from orchestrator import Budget, Orchestrator, RateLimit
from orchestrator._store import tables
from orchestrator.testing import code
from tests.agents import agent
from tests.benchmarks.deployed import stores
from tests.benchmarks.harness import benchmark, race, report, same, timed
from tests.store.helpers import sql

MANY = 100_000


def multiply(url, table, times, **changed):
    """Add copies of each row of a table. `changed` has the SQL of some columns, in terms of `n`."""
    names = [column.name for column in table.columns]
    sql(
        url,
        f"INSERT INTO {table.name} ({', '.join(names)}) "
        f"WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers "
        f"WHERE n < {times}) "
        f"SELECT {', '.join(changed.get(name, name) for name in names)} FROM numbers, {table.name}",
    )


@benchmark
async def listing():
    lead = agent("Lead", code("print(1)"), "Done.")

    async def page(orc, size, **filters):
        same(len(await orc.conversations(**filters)), size)

    with stores() as urls:
        for name, url in urls.items():
            async with Orchestrator(store=url) as orc:
                (await orc.execute(lead, "Go.", labels={"tenant": "big", "user": "u"})).unwrap()
                ids = {"id": "id || '_' || n", "run": "run || '_' || n"}
                multiply(url, tables.conversations, MANY, **ids)
                failed = "CASE WHEN n % 1000 = 0 THEN 'cancelled' ELSE 'ok' END"
                multiply(url, tables.nodes, MANY, **ids, parent="parent || '_' || n", status=failed)
                value = "CASE WHEN name = 'user' THEN value || (n % 1001) ELSE value END"
                row = {"run": ids["run"], "value": value, "state": failed, "updated": "updated - n"}
                multiply(url, tables.listing, MANY, **row)
                if name == "PostgreSQL":
                    sql(url, "ANALYZE")  # as autovacuum would have by now
                big = {"tenant": "big"}
                filters = {
                    "all": (50, {}),
                    "a label that all have": (50, {"labels": big}),
                    "its last page": (50, {"labels": big, "before": time.time() - MANY + 100}),
                    "and a rare label": (50, {"labels": big | {"user": "u7"}}),
                    "and a rare state": (50, {"labels": big, "state": "cancelled"}),
                    "running, of which none": (0, {"state": "running"}),
                }
                pages = {k: timed(partial(page, orc, n, **f)) for k, (n, f) in filters.items()}
                report(
                    f"A page of 50 among {MANY:,} conversations, on {name}",
                    await race(pages, rounds=15),
                    at_most=dict.fromkeys(pages, 50),
                )


@benchmark
async def full_window():
    lead = agent("Lead", "Done.", tokens=(1, 0))
    priced = Budget(rates={"input": 1, "output": 1})

    async def run(orc, key):
        limit = RateLimit(key=key, window=30 * 86_400, max_cost=50)
        same((await orc.execute(lead, "Go.", budget=priced, rate_limit=limit)).value, "Done.")

    with stores() as urls:
        for name, url in urls.items():
            async with Orchestrator(store=url) as orc:
                await run(orc, "full")
                earlier = {"at": "at - 20 * n", "total": "total - amount * n"}
                multiply(url, tables.rate_events, MANY, **earlier)
                if name == "PostgreSQL":
                    sql(url, "ANALYZE")
                runs = {key: timed(partial(run, orc, key)) for key in ("empty", "full")}
                report(
                    f"A run under max_cost, with {MANY:,} requests in its window, on {name}",
                    await race(runs, rounds=25),
                    times={"full": 1.2},
                    of="empty",
                )
