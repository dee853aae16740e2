"""The Lua interpreter."""
