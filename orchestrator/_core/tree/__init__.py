"""The tree of work in a run: its scopes, cancellation, events and approvals.

The protocols that a store and the task queues implement are here too.
"""
