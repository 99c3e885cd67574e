"""Where an identity is kept."""
