"""Times the hostile cases whose work the test suite only counts."""

import os
import sys
import tempfile

import anyio

from tests.benchmarks.harness import benchmark, met
from tests.stalls import LONGEST_STALL

TESTS = [
    "tests/core/test_event_loop_lag.py",
    "tests/mcp/test_mcp_sizes.py",
    "tests/model/test_tool_search.py",
]


@benchmark
async def stalls():
    print("\nThe CPU time of the loop's longest round, beside a hostile snippet, model or peer")
    with tempfile.NamedTemporaryFile("r") as report:
        command = [sys.executable, "-m", "pytest", "-q", *TESTS]
        environment = os.environ | {"TIME_STALLS": report.name}
        tests = await anyio.run_process(command, env=environment, check=False)
        assert tests.returncode == 0, tests.stdout.decode()
        for line in report:
            figure, _, test = line.removesuffix(" (call)\n").partition(" ")
            seconds, name = float(figure), test.partition("::test_")[2].replace("_", " ")
            print(f"  {1000 * seconds:4.0f} ms  {met(seconds < LONGEST_STALL):7}{name[:100]}")
