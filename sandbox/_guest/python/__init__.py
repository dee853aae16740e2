"""The Python interpreter. Start at `interpreter.py`, which puts the folders together."""
