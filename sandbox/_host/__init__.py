"""The trusted side of a sandbox, which starts guests and treats all that they send as hostile.

Each folder imports only those after it: session, state, functions, process, files, values, base.
"""
