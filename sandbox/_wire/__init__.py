"""What the host and its guests say to each other, and the data that may cross."""
