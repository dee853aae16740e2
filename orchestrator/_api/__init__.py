"""The classes that programs use, such as `Orchestrator` and `Chat`.

This is the only package that chooses plug-ins and adapters for the core.
"""
