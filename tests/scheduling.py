"""How pytest-xdist shares the tests between its processes. A serial run is not affected."""

import os

import pytest

# These groups start first, so that no long one is left running alone at the end. The four that use
# Temporal mostly wait, so they are spread out among those that keep the cores busy.
LONGEST_FIRST = [
    "temporal/test_workers",
    "notebook/test_lab",
    "providers",
    "own-workers",
    "store/test_crashes",
    "mcp/test_mcp_sizes",
    "core/test_random_trees",
    "fleet-sqlite",
    "api/test_types",
    "store/test_continuing",
    "display/test_in_a_browser",
    "fleet-postgres",
    "api/test_native_cancellation",
    "sandbox/test_differential",
    "core/test_approvals",
    "core/test_event_loop_lag",
    "limits/test_tree_memory",
    "mcp/test_mcp_server",
    "sandbox/test_dataframes",
    "fuzz/test_properties",
    "store/test_formats",
    "test_support_desk",
    "test_examples",
    "test_packaging",
    "test_docs",
]


def group_of(item):
    """The tests of one group run in one process and in order, so its fixtures start only once.

    A group is a file, with three exceptions. The tests that share a fleet of workers stay together.
    So do the few in each file that start their own workers, and those that import providers' SDKs.
    """
    if "fleet" in item.fixturenames:
        return f"fleet-{item.callspec.params['fleet']}"
    file = item.nodeid.partition(".py::")[0].removeprefix("tests/")
    if file.startswith("temporal/") and file != "temporal/test_workers":
        return "own-workers"
    if "provider" in item.fixturenames or file == "spec/test_definitions":
        return "providers"
    return file


def rank(item):
    group = group_of(item)
    return LONGEST_FIRST.index(group) if group in LONGEST_FIRST else len(LONGEST_FIRST)


def group_and_sort(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    items.sort(key=rank)


def process_count():
    """One more process than there are cores, because many tests wait for a deadline."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores + 1, 8)  # more would only wait for the longest groups
