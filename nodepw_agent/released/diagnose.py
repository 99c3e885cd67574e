"""Released names of diagnose/ that have moved."""

from nodepw_agent.diagnose.host_names import host_part, same_machine

__all__ = ["host_part", "same_machine"]
