"""The `orchestrator` command.

Its options, its output and its questions on a terminal belong here.
"""
