"""A trace, as people read it. Every text in one is untrusted."""
