"""Reads an agent and all that it can reach into a checked `AgentSpec`.

The tasks, inputs and files that the host gives to an agent are checked here too.
"""
