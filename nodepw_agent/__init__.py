"""Keeps an RKE2 or K3s node's password, id and name the same."""

__version__ = "0.4.0"
