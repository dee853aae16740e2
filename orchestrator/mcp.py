"""MCP, in both directions. It needs the `mcp` extra."""

from orchestrator._mcp.client import MCPTools
from orchestrator._mcp.server import serve_http, serve_stdio

__all__ = ["MCPTools", "serve_http", "serve_stdio"]
