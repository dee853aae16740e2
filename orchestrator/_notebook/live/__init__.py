"""The live tree that each run draws under its cell.

It follows a run's events, and draws on a thread of its own.
"""
