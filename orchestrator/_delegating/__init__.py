"""The one path to a sub-agent: admission, accounting and lifetimes."""
