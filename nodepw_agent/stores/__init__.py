"""Where an identity is kept, or derived from. base.py says what every store can do."""
