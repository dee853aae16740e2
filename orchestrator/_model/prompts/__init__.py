"""Writes what a model reads: its instructions, its tools' documentation and its snippets' results.

Nothing here sends a request.
"""
