"""Observe the node, decide, and apply: every write of an identity starts here."""
