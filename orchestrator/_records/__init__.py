"""What a run gives back: outcomes, reasons, usage, the trace, events and errors.

These are plain values that every layer above shares, with the ways to write them as text.
"""
