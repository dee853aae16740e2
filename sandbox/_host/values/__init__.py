"""Plain data: decoding it from a guest, copying it for one, and validating it against a type.

The results and images that a snippet gives back are defined here too.
"""
