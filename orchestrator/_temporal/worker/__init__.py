"""The worker's side of a queued call: it takes calls from a queue, and runs their agents."""
