"""The log of the snippet that is under way, and the replay that resumes it in a new guest."""
