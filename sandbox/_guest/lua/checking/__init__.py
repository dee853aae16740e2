"""Finds the mistakes in a Lua snippet without running it, from the output of Lua's own compiler."""
