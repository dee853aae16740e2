"""Budgets, timeouts, prices and rate limits.

Each says what has been spent, and whether more may be.
"""
