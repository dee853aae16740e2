"""Use an MCP server's tools, or serve an agent's sandbox over MCP. It needs the `mcp` extra."""

from orchestrator._mcp.client import MCPTools
from orchestrator._mcp.server import serve_http, serve_stdio

__all__ = ["MCPTools", "serve_http", "serve_stdio"]
