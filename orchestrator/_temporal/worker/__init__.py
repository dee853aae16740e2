"""The worker's side of a queued call.

It takes calls from a queue, and runs their agents.
"""
