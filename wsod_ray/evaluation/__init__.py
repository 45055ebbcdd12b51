"""Scoring objects against truth."""
