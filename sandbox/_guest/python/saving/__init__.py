"""Saves a Python guest's variables by value, and restores them in another guest.

The encoding is pickle, which only a guest ever loads, with reducers of our own wherever pickle
would fail or be inexact.
"""
