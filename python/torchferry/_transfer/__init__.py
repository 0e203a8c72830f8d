"""Moves one object: now, in the background, or behind the loop."""
