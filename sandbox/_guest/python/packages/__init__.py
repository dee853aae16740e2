"""Adapts installed packages to a guest, which has neither a screen nor a terminal.

Nothing here imports a package. Each is adapted when it is loaded, in the fork server or in a guest.
"""
