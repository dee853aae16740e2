"""Trusted code that runs inside sandboxes. The host only ever uses its path."""
