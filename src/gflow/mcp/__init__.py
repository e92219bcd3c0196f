"""The MCP server: the queue as tools for agents. It is a client of the daemon like any command."""
