"""Reads the Lua snapshots of formats 1 and 2. Nothing writes those any more."""
