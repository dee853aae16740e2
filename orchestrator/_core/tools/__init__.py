"""The one path to a tool: its arguments are validated, and it is approved, admitted and called.

The connections to tool servers are kept here too.
"""
