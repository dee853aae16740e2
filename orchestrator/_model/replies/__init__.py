"""Reads what a model has written, whole or piece by piece.

It sorts a reply into words, reasoning and code, and says whether the reply is complete.
"""
