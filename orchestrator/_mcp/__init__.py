"""The Model Context Protocol, in both directions."""

from orchestrator._records.errors import require_extra

require_extra("mcp", "MCP", "mcp")
