"""The worker's half: it takes calls from a queue, and runs their agents."""
