"""Runs agents: conversations, their code, and their calls to models, tools and other agents.

It works in memory by itself and names no plug-in, which `run` and `runtime` are handed.
"""
