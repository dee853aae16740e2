"""What a user writes, such as agents, tools, contracts and settings, and its checked form."""
