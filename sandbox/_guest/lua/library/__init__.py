"""The globals that a Lua snippet sees.

Each file replaces a part of Lua's library, or adds to it.
"""
