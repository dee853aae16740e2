"""The caller's side of a queued call.

It sends the call, follows its events and waits for the reply.
"""
