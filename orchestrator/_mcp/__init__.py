"""The Model Context Protocol: using a server's tools, and serving an agent's sandbox.

Only this folder imports the protocol's SDK, and it trusts nothing that a peer sends.
"""

from orchestrator._records.errors import require_extra

require_extra("mcp", "MCP", "mcp")
