"""The Lua interpreter.

`interpreter.py` loads every Lua file, and `interpreter.lua` puts them together.
"""
