"""One guest process and its socket: starting it, measuring it, and killing it.

It carries messages, and knows nothing of runs.
"""
