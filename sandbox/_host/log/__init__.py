"""The log of what a session's guest has done, and the replay that brings a lost guest back."""
