"""The caller's half: it sends a call to a queue, and waits for the reply."""
