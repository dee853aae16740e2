"""The Model Context Protocol: using a server's tools, and serving an agent's sandbox."""

from orchestrator._records.errors import require_extra

require_extra("mcp", "MCP", "mcp")
