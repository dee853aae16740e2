"""Gets one response from a provider, through pydantic-ai's adapters.

Streaming, retries and the reading of a provider's errors belong here.
"""
