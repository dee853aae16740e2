"""Runs agents: conversations, the turn loop, code execution and delegation.

It works in memory by itself. `protocols` and `checkpoints` say what a plug-in can add.
"""
