"""What the next start does, and what the node would survive. Pure: no disk, clock or process."""
