"""Goes once its last importer has moved."""

from nodepw_agent.node.current import claim_command

__all__ = ["claim_command"]
