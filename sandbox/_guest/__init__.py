"""The confined side: the fork server, and the guests that it makes.

It imports neither anyio nor pydantic, so that a guest stays small.
"""
