"""What a model is sent, and how its reply is read.

Whether a request may be made, and who pays for it, is decided in `_core`.
"""
