"""What a user writes to define an agent: its class, settings, budgets, contracts and marks.

These objects only hold what was written, and `reading` checks them as a whole.
"""
