"""The caller's side of a queued call: it sends the call, and waits for the reply."""
