"""Moved to from_node.py."""

from nodepw_agent.cluster.from_node import CHART_LABEL

__all__ = ["CHART_LABEL"]
