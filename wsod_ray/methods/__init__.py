"""Tensors in, objects out. Nothing here imports Ray or reads a file format."""
