"""Budgets, deadlines, prices and rate limits: what has been spent, and whether more may be."""
