"""An operator's commands on a node."""
