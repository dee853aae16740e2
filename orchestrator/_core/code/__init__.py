"""Runs an agent's snippets in its sandbox, under their deadline, and answers their calls.

`AgentTool`, an agent's inputs and files, and the keeping of idle guests are here too.
"""
