"""What the host and its workers say to each other, and the data that may cross."""
