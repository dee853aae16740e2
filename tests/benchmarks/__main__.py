"""Runs the benchmarks: `python -m tests.benchmarks [NAME...]`.

The figures are medians, with their quartiles.
"""

import os
import platform
import subprocess
import sys
from importlib.metadata import version

import anyio
import pytest

from tests.benchmarks import (  # noqa: F401  (they register)
    checking,
    delegation,
    deployed,
    everyday_code,
    live_data,
    log,
    memory_growth,
    mounts,
    sandboxes,
    scale,
    stalls,
    starting,
    stored_turns,
    tenants,
    traces,
    turns,
    values,
)
from tests.benchmarks.harness import BENCHMARKS

if len(sys.argv) == 2:
    try:
        anyio.run(BENCHMARKS[sys.argv[1]])
    except pytest.skip.Exception as skipped:
        print(f"\nSkipped {sys.argv[1]}: {skipped}")
else:
    peers = ", ".join(
        f"{p} {version(p)}" for p in ("pydantic-monty", "smolagents", "pydantic-ai-slim")
    )
    print(f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}")
    print(peers, flush=True)
    # Each runs in a new interpreter, so that none inherits another's heap or processes.
    for name in sys.argv[1:] or BENCHMARKS:
        subprocess.run([sys.executable, "-m", "tests.benchmarks", name], check=True)
