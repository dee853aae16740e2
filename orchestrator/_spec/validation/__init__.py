"""Checks results, contracts' inputs and tools' arguments against types and JSON Schemas.

The data comes from models and snippets, so the work of each check is bounded.
"""
