"""Keeps the standard library's hooks from running at each fork.

They would make every guest copy over a hundred pages, and are not needed: the server has no other
thread to clean up after, and each interpreter reseeds its own random numbers.
"""

import os


def import_without_fork_hooks(*modules: str) -> None:
    """Call this before anything else has imported the modules, because a hook cannot be removed."""
    register = os.register_at_fork
    os.register_at_fork = lambda **hooks: None
    try:
        for name in modules:
            __import__(name)
    finally:
        os.register_at_fork = register
