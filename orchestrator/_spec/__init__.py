"""What a user writes, such as agents, tools, contracts and settings, and its checked form.

Nothing here runs an agent or sends a request.
"""
