"""Wiring the hook into a host, directly or through a provisioning format."""
