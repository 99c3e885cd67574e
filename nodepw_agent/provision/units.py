"""The systemd files, for the provisioning formats."""

from nodepw_agent.node.units import *  # noqa: F403
