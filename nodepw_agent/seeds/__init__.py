"""Where a node's seed comes from."""
