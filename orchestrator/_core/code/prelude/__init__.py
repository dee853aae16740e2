"""Trusted code that runs inside sandboxes. The host never imports it."""
