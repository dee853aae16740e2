"""The Python that a snippet may write: its syntax, built-ins and imports.

This is the second layer of defence, after the kernel's.
"""
