"""The optimizer, its schedule and the guard against bad steps."""
