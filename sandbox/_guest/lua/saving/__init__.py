"""Saves a Lua guest's variables by value, and restores them in another guest.

`snapshot.lua` describes the format.
"""
