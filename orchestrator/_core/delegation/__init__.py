"""The one path to an agent, whoever calls it.

A call is approved, checked against its budgets and admitted here, and a long-lived agent's messages
wait in its mailbox.
"""
