"""Moved to model.py."""

from nodepw_agent.cluster.model import is_down_agent, is_down_for

__all__ = ["is_down_agent", "is_down_for"]
