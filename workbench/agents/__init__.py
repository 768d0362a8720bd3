"""Coding agents: pointing one at our server, and capturing the system prompt and tools that it sends."""
