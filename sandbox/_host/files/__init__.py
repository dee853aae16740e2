"""The working folder on the disk, and the host's copy of the files in it.

A guest may change that folder at any moment, so nothing in it is trusted.
"""
