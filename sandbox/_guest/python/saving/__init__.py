"""Saves a Python guest's variables by value, and restores them in another guest.

The encoding is pickle, with reducers of our own wherever pickle would fail or be inexact. Only a
guest ever loads it.
"""
