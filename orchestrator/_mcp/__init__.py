"""The Model Context Protocol, in both directions."""

import importlib.util

from orchestrator._definitions.errors import ConfigError

if not importlib.util.find_spec("mcp"):
    raise ConfigError('MCP needs a library that is missing. Install this package\'s "mcp" extra.')
