"""Explaining why a node is not joining."""
