"""What a user writes to define an agent: its class, settings, budgets, contracts and tools.

Each is checked by itself here, and `reading` checks them as a whole.
"""
