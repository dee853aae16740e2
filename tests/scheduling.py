"""How pytest-xdist shares the tests between its processes. A serial run is not affected."""

import os

import pytest

# These groups start first, so that no long one is left running alone at the end. Those that use
# Temporal mostly wait, which leaves the cores to the other processes.
LONGEST_FIRST = [
    "temporal/test_workers",
    "notebook/test_lab",
    "providers",
    "store/test_crashes",
    "fleet-sqlite",
    "fleet-postgres",
    "store/test_races",
    "store/test_resuming",
    "notebook/test_notebook",
    "notebook/test_live",
    "cli/test_runs",
    "cli/test_terminal",
    "test_support_desk",
    "test_examples",
    "test_packaging",
    "core/test_random_trees",
    "core/test_event_loop_lag",
    "limits/test_tree_memory",
    "store/test_formats",
    "store/test_outages",
    "test_docs",
]


def group_of(item):
    """The tests of one group run in one process and in order, so its fixtures start only once.

    A group is a file, with two exceptions. The tests that share a fleet of workers stay together,
    and so do those that import the providers' SDKs.
    """
    if "fleet" in item.fixturenames:
        return f"fleet-{item.callspec.params['fleet']}"
    file = item.nodeid.partition(".py::")[0].removeprefix("tests/")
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
