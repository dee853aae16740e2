"""One agent from its start to its stop, and the loop of requests and snippets that is a turn.

Resuming a turn after a pause or a crash belongs here too.
"""
