"""Errors, limits, memory accounts, threads and time slices.

Every other part of the host uses these, and they use no other part.
"""
