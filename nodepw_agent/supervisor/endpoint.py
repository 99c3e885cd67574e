"""Moved to client.py."""

from nodepw_agent.supervisor.client import parse_token

__all__ = ["parse_token"]
