"""The Model Context Protocol, in both directions."""

from orchestrator._definitions.errors import require_extra

require_extra("mcp", "MCP", "mcp")
