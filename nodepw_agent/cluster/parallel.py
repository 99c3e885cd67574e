"""Moved to api.py."""

from nodepw_agent.cluster.api import in_parallel as in_parallel

__all__ = ["in_parallel"]
