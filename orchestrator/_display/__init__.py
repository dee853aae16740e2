"""Renders a trace as HTML and as text. All the text in a trace is untrusted."""
