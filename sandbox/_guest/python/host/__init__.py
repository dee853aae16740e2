"""The host as a Python snippet sees it.

Its functions, its modules, and the images and variables that go back to it are here.
"""
