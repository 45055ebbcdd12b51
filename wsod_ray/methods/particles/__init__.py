"""Particles of one known size, from presence labels."""
