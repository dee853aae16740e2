"""A host function as a snippet calls it.

Its arguments are bound and validated here, and `CallHandler` says how any call is answered.
"""
