"""Brings a state in format 1 or 2 over to format 3. Only `Session` knows of this package.

A snapshot in those formats holds only data. In format 2, functions and other objects are in the
log, as the snippets that made them. So those snippets are replayed once, and saved by value.
"""

from sandbox._host.format_2.upgrade import OldState

__all__ = ["OldState"]
