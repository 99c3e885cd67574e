"""Moved to api.py."""

from nodepw_agent.cluster.api import list_names as list_names
from nodepw_agent.cluster.api import list_objects as list_objects

__all__ = ["list_names", "list_objects"]
