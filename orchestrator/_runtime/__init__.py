"""Conversations, and the loop between a model and its sandbox."""
