"""What outlives a guest: the snapshot, the log, and the readers of their older formats.

Nothing here does I/O.
"""
