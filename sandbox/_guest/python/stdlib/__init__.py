"""Changes to the standard library, so that it works in a confined process.

They also make clocks and random sources repeat in a replay.
"""
