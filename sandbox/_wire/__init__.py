"""All that the host and a guest share: messages, plain data and the fixed limits.

It imports neither side.
"""
