"""Putting a question to a person."""
