"""Runs a snippet, answers its calls, and replaces a guest that is gone.

Start at `Session.run`; what happens at a deadline is in `execution.py`.
"""
