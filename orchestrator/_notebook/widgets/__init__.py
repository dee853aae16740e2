"""Talks to the program that shows the notebook, through widgets where it has them.

Forms for approvals and questions belong here.
"""
