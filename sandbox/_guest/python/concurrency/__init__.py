"""Cooperative concurrency for Python snippets: `parallel_map`, asyncio and executors.

All of it runs on one scheduler of greenlets, so what a snippet does depends only on the order of
the host's answers and on its readings of `time.monotonic()`. Start at `runs.py`.
"""
