"""Moved to model.py."""

from nodepw_agent.cluster.model import NODES_PATH as NODES_PATH
from nodepw_agent.cluster.model import ClusterNode as ClusterNode
from nodepw_agent.cluster.model import describe as describe
from nodepw_agent.cluster.model import list_node_names as list_node_names
from nodepw_agent.cluster.model import read_named_nodes as read_named_nodes
from nodepw_agent.cluster.model import read_node as read_node
from nodepw_agent.cluster.model import read_nodes as read_nodes

__all__ = [
    "NODES_PATH",
    "ClusterNode",
    "describe",
    "list_node_names",
    "read_named_nodes",
    "read_node",
    "read_nodes",
]
