"""Adapts pydantic-ai's agents and toolsets to the core, which knows of neither.

`_api` registers these adapters, and each loads pydantic-ai only when it is first used.
"""
